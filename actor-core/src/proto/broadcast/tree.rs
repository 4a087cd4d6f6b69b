//! Who gets a large object from whom, as its keeper decides it.
//!
//! Each source feeds one other node at a time. So fetches that begin together form a chain, in which
//! every link is busy, and later ones fan out from those that are done.
//!
//! Invariants:
//! 1. A member's source joined before it did, so no circle can form.
//! 2. While a member on a node is of use, no later one on that node reads from another node.

use stayput_gpu_objects::ProcessId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The keeper, in one transfer that nobody can relay.
    Direct,
    Keeper,
    Member(ProcessId),
}

struct Member {
    id: ProcessId,
    /// With none it is on a node by itself.
    node: Option<String>,
    /// `None` once its fetch has ended.
    source: Option<Source>,
    /// Whether it has failed another.
    is_shunned: bool,
}

#[derive(Default)]
pub(super) struct Tree(Vec<Member>);

impl Member {
    fn is_beside(&self, other: &Self) -> bool {
        self.node.is_some() && self.node == other.node
    }
}

impl Tree {
    pub fn source_of(&self, id: ProcessId) -> Option<Source> {
        self.0.iter().find(|member| member.id == id)?.source
    }

    /// Forgets the processes that no longer hold the object.
    pub fn retain(&mut self, holds: impl Fn(ProcessId) -> bool) {
        self.0.retain(|member| holds(member.id));
    }

    pub fn handle_failure(&mut self, id: ProcessId) {
        self.0.iter_mut().filter(|member| member.id == id).for_each(|it| it.is_shunned = true);
    }

    pub fn handle_end(&mut self, id: ProcessId) {
        self.0.iter_mut().filter(|member| member.id == id).for_each(|it| it.source = None);
    }

    /// Gives `id` a source. If that was fetching directly, it is to start again in chunks. With
    /// `is_late`, such a fetch has come too far for that to pay, unless it is on the same node.
    pub fn handle_join(&mut self, id: ProcessId, node: Option<String>, is_late: bool) -> Source {
        let at = self.0.iter().position(|member| member.id == id).unwrap_or_else(|| {
            self.0.push(Member { id, node, source: None, is_shunned: false });
            self.0.len() - 1
        });
        let is_new_fetch = self.0[at].source.take().is_none();
        let (me, others) = (&self.0[at], self.0.iter().filter(|member| !member.is_shunned));
        let is_free = |&source: &usize| {
            let source = &self.0[source];
            let is_fed =
                |it: &Member| it.source == Some(Source::Member(source.id)) && !it.is_beside(source);
            !others.clone().any(is_fed)
        };
        let earlier = (0..at).filter(|&earlier| !self.0[earlier].is_shunned);
        let mut far =
            earlier.clone().filter(|&it| !is_late || self.0[it].source != Some(Source::Direct));
        let chosen = (earlier.clone().find(|&earlier| self.0[earlier].is_beside(me)))
            .or_else(|| far.clone().find(is_free))
            .or_else(|| far.next_back());
        let is_alone = is_new_fetch && self.0.iter().all(|member| member.source.is_none());
        let source = match chosen.map(|chosen| &mut self.0[chosen]) {
            Some(chosen) => {
                chosen.source =
                    chosen.source.map(|it| if it == Source::Direct { Source::Keeper } else { it });
                Source::Member(chosen.id)
            }
            None if is_alone => Source::Direct,
            None => Source::Keeper,
        };
        *self.0[at].source.insert(source)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn id(number: u64) -> ProcessId {
        ProcessId::from_bits(number)
    }

    #[test]
    fn fetches_that_begin_together_form_a_chain_that_mends_around_a_failure() {
        let mut tree = Tree::default();
        let mut join = |number: u64| tree.handle_join(id(number), Some(number.to_string()), false);
        assert_eq!(join(0), Source::Direct);
        (1..5).for_each(|number| assert_eq!(join(number), Source::Member(id(number - 1))));
        assert_eq!(tree.source_of(id(0)), Some(Source::Keeper));
        tree.handle_failure(id(2));
        assert_eq!(tree.handle_join(id(3), None, false), Source::Member(id(1)));
        tree.handle_failure(id(0));
        assert_eq!(tree.handle_join(id(1), None, false), Source::Keeper);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn sources_are_earlier_and_on_the_same_node_where_one_is(
            steps in prop::collection::vec((0..6u8, 0..9u64, any::<bool>()), 0..80)
        ) {
            let mut tree = Tree::default();
            for (step, number, is_late) in steps {
                match step {
                    0 => tree.handle_failure(id(number)),
                    1 => tree.handle_end(id(number)),
                    _ => {
                        let source = tree.handle_join(id(number), Some((number % 4).to_string()), is_late);
                        let (earlier, rest) = tree.0.split_at(tree.0.iter().position(|it| it.id == id(number)).unwrap());
                        let found = earlier.iter().find(|it| source == Source::Member(it.id));
                        prop_assert!(found.is_some() || !matches!(source, Source::Member(_)), "invariant 1");
                        prop_assert!(found.is_none_or(|it| it.source != Some(Source::Direct)));
                        if earlier.iter().any(|it| !it.is_shunned && it.is_beside(&rest[0])) {
                            prop_assert!(found.is_some_and(|it| it.is_beside(&rest[0])), "invariant 2");
                        }
                    }
                }
            }
        }
    }
}
