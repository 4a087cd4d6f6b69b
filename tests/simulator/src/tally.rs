//! Counts that show what the seeds exercise.

macro_rules! tally {
    ($($count:ident,)*) => {
        /// What happened in a run, or in many.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[allow(missing_docs, reason = "each is a count of what it names")]
        pub struct Tally { $(pub $count: u64),* }

        impl Tally {
            /// The lowest of the counts.
            pub fn least(&self) -> u64 {
                [$(self.$count),*].into_iter().min().unwrap_or(0)
            }
        }

        impl std::ops::AddAssign for Tally {
            fn add_assign(&mut self, more: Self) {
                $(self.$count += more.$count;)*
            }
        }
    };
}

tally! {
    events,
    faults,
    head_restarts,
    members_given_up,
    actor_restarts,
    replacements,
    calls,
    retries,
    rebuilds,
    fetches,
    views,
    reads,
    chunks,
    splits,
    cancellations,
    revocations,
    restores,
    quarantines,
    collectives,
}
