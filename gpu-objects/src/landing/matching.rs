//! Which of the caller's buffers each of an object's tensors goes to.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::codec::Name;

/// For each of the object's tensors, the position of its buffer. There are as many of each.
///
/// They match by name, and those that share a name in order. So do all, if one side has no names.
pub(super) fn pair<'a>(
    tensors: Vec<Name<'a>>,
    buffers: Vec<Name<'a>>,
) -> Result<Vec<usize>, String> {
    let has_no_names = |names: &[Name<'_>]| names.iter().all(|name| name.0.is_empty());
    if has_no_names(&tensors) || has_no_names(&buffers) {
        return Ok((0..tensors.len()).collect());
    }
    by_name(&tensors, &buffers).or_else(|(tensor, buffer)| {
        let refusal = format!(
            "the object has a tensor {} and no such buffer, and there is a buffer {} instead",
            tensors[tensor], buffers[buffer]
        );
        // One side may be only the part of the other that has the tensors.
        by_name(&unwrapped(tensors), &unwrapped(buffers)).map_err(|_| refusal)
    })
}

/// The error is the position of a tensor, and of a buffer, that have no match.
fn by_name(tensors: &[Name<'_>], buffers: &[Name<'_>]) -> Result<Vec<usize>, (usize, usize)> {
    let mut free = FxHashMap::<_, VecDeque<usize>>::default();
    for (position, name) in buffers.iter().enumerate() {
        free.entry(name).or_default().push_back(position);
    }
    let found = Vec::from_iter(tensors.iter().map(|name| free.get_mut(name)?.pop_front()));
    match found.iter().position(Option::is_none).zip(free.into_values().flatten().min()) {
        Some(unmatched) => Err(unmatched),
        None => Ok(found.into_iter().flatten().collect()),
    }
}

/// Without the labels that all start with. Each keeps its last.
fn unwrapped(mut names: Vec<Name<'_>>) -> Vec<Name<'_>> {
    let shared = |name: &Name<'_>| {
        let same = name.0.iter().zip(&names[0].0).take_while(|(a, b)| a == b).count();
        same.min(name.0.len().saturating_sub(1))
    };
    let shared = names.iter().map(shared).min().unwrap_or(0);
    names.iter_mut().for_each(|name| drop(name.0.drain(..shared)));
    names
}
