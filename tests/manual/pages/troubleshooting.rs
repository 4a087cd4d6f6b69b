/// It stands for the crate, which nothing else here needs.
mod tracing_subscriber {
    pub mod fmt {
        pub fn init() {}
    }
}

example!(1);
