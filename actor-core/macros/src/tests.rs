//! Every mistake that the macros themselves refuse. `tests/macros` has those that the compiler finds
//! in their output, and checks where the errors point.

use proc_macro2::TokenStream;

use crate::{entry, model, task};

fn tokens(text: &str) -> TokenStream {
    text.parse().unwrap()
}

#[track_caller]
fn assert_refused<T>(result: syn::Result<T>, input: &str, expected: &str) {
    let error = result.err().unwrap_or_else(|| panic!("`{input}` was accepted")).to_string();
    assert!(error.contains(expected), "`{input}` gave: {error}");
}

fn actor(options: &str, block: &str) -> syn::Result<model::Actor> {
    model::Actor::parse(tokens(options), &mut syn::parse_str(block).unwrap())
}

#[test]
fn a_block_that_names_no_one_type_is_refused() {
    for (block, expected) in [
        ("impl Clone for A {}", "on a plain impl block"),
        ("impl<T> A<T> {}", "an actor cannot be generic"),
        ("impl A<u8> {}", "an actor cannot be generic"),
    ] {
        assert_refused(actor("", block), block, expected);
    }
}

#[test]
fn bad_lanes_are_refused() {
    for (options, expected) in [
        ("limit = 2", "an actor's options are"),
        ("lane(a), lane(a)", "there is already a lane `a`"),
        ("lane(default)", "there is already a lane `default`"),
        ("lane(limit = 2)", "a lane starts with its name"),
        ("lane(a, limit = 0)", "must be at least 1"),
        ("lane(a, threads = 0)", "must be at least 1"),
        ("lane(a, limit = 1, limit = 2)", "`limit` is given twice"),
        ("lane(a, fast)", "a lane's options are"),
    ] {
        assert_refused(actor(options, "impl A {}"), options, expected);
    }
}

#[test]
fn a_method_that_cannot_be_called_from_another_process_is_refused() {
    for (method, expected) in [
        ("fn spawn(&self) {}", "`spawn` is the function that starts the actor"),
        ("fn f<T>(&self) {}", "method cannot be generic"),
        ("unsafe fn f(&self) {}", "method cannot be unsafe"),
        ("fn f(self) {}", "takes `&self` or `&mut self`"),
        ("fn f(&self, x: &mut u8) {}", "the caller would not see a change"),
        ("fn f(&self, x: impl Copy) {}", "`impl Trait` cannot cross processes"),
        ("fn f(&self) -> Option<&u8> {}", "a reference cannot cross processes"),
        ("fn f(&self, a: Yield<u8>, b: Yield<u8>) {}", "a method has one `Yield`"),
        ("fn new(out: Yield<u8>) -> Self {}", "only an actor's method can take a `Yield`"),
    ] {
        assert_refused(actor("", &format!("impl A {{ {method} }}")), method, expected);
    }
}

#[test]
fn an_option_that_could_not_take_effect_is_refused() {
    for (method, expected) in [
        ("#[stayput(fast)] fn f(&self) {}", "a method's options are"),
        ("#[stayput(retries = 1)] fn new() -> Self {}", "only a method that takes `self`"),
        ("#[stayput(lane = b)] fn f(&self) {}", "declare this lane"),
        ("#[stayput(lane = a)] fn f(&mut self) {}", "a `&mut self` method runs alone"),
        ("#[stayput(rebuild)] fn f(&self, out: Yield<u8>) {}", "cannot be retried"),
        ("#[stayput(retries = 1)] #[stayput(retries = 2)] fn f(&self) {}", "is given twice"),
        ("#[stayput(batch = 0)] fn f(&self) {}", "must be at least 1"),
        ("#[stayput(batch_wait_ms = 1)] fn f(&self) {}", "needs `batch = N`"),
        ("#[stayput(batch = 2)] fn f(&self) -> Vec<u8> {}", "a batch needs a parameter"),
        ("#[stayput(batch = 2)] fn f(&self, x: u8) -> Vec<u8> {}", "is a `Vec` or a slice"),
        ("#[stayput(batch = 2)] fn f(&self, x: Vec<u8>) -> Result<u8> {}", "returns a `Vec`"),
        (
            "#[stayput(batch = 2)] fn f(&self, x: Vec<Yield<u8>>) -> Vec<()> {}",
            "a batch cannot yield",
        ),
        ("#[stayput(on_start)] fn f(&self, x: u8) {}", "a hook takes no arguments"),
        ("#[stayput(on_start, on_stop)] fn f(&self) {}", "a hook takes no other option"),
        ("#[stayput(lane = a, on_stop)] fn f(&self) {}", "a hook takes no other option"),
        (
            "#[stayput(on_stop)] fn f(&self) {} #[stayput(on_stop)] fn g(&self) {}",
            "`f` is the `on_stop` hook already",
        ),
    ] {
        assert_refused(actor("lane(a)", &format!("impl A {{ {method} }}")), method, expected);
    }
}

#[test]
fn a_trait_that_cannot_be_an_interface_is_refused() {
    for (options, item, expected) in [
        ("", "trait A<T> {}", "an interface cannot be generic"),
        ("unordered", "trait A {}", "give this option to its actors"),
        ("implements(B)", "trait A {}", "give this option to its actors"),
        ("", "trait A { fn f(&self) -> Self::Item; }", "do not know `Self`"),
        ("", "trait A { #[stayput(on_stop)] fn f(&self); }", "the actor's own impl block"),
        ("", "trait A { #[stayput(rebuild)] fn f(); }", "only a method that takes `self`"),
    ] {
        let parsed = model::Actor::parse_trait(tokens(options), &mut syn::parse_str(item).unwrap());
        assert_refused(parsed, item, expected);
    }
}

#[test]
fn a_function_that_cannot_be_a_task_is_refused() {
    for (options, function, expected) in [
        ("memory = 1", "fn f() {}", "a task's options are"),
        ("cpus = 1, cpus = 2", "fn f() {}", "`cpus` is given twice"),
        ("", "fn f<T>() {}", "a task cannot be generic"),
        ("", "fn f(&self) {}", "a task is a free function"),
        ("retries = 0", "fn f(out: Yield<u8>) {}", "only an actor's method can take a `Yield`"),
    ] {
        let expanded = task::expand(tokens(options), &syn::parse_str(function).unwrap());
        assert_refused(expanded, function, expected);
    }
}

#[test]
fn a_function_that_cannot_be_a_driver_is_refused() {
    for (options, function, expected) in [
        ("flavor = 1", "async fn main() {}", "this attribute takes no options"),
        ("", "fn main() {}", "this function must be async"),
        ("", "async fn main(x: u8) {}", "this function must have no parameters"),
        ("", "async fn main<T>() {}", "this function must have no parameters"),
    ] {
        for kind in [entry::Kind::Main, entry::Kind::Test] {
            let function = syn::parse_str(function).unwrap();
            let output = entry::expand(tokens(options), function, kind).to_string();
            assert!(output.contains("compile_error") && output.contains(expected), "{output}");
        }
    }
}
