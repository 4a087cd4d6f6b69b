//! The runtime logs through `tracing`. Where the program has set no subscriber, standard error shows
//! what `RUST_LOG` asks for, by default all but `debug` and `trace`.
//!
//! No global subscriber is set here, since the program may set its own at any time.

use std::fmt;
use std::sync::LazyLock;

#[doc(hidden)]
pub use tracing;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Event, Level, Subscriber, dispatcher};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

const TARGET: &str = "stayput";

static STANDARD_ERROR: LazyLock<Dispatch> = LazyLock::new(|| {
    let asked = std::env::var("RUST_LOG")
        .ok()
        .filter(|text| !text.is_empty())
        .and_then(|text| text.parse::<Targets>().ok());
    // A variable that only names other targets leaves this one as it is.
    let is_about_us =
        |it: &Targets| it.default_level().is_some() || it.iter().any(|it| it.0 == TARGET);
    let targets =
        asked.filter(is_about_us).unwrap_or_else(|| Targets::new().with_default(Level::INFO));
    let most = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR]
        .into_iter()
        .find(|level| targets.would_enable(TARGET, level));
    let most = LevelFilter::from(most);
    let filter = filter_fn(move |it| it.is_event() && it.target() == TARGET && *it.level() <= most);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).event_format(Line);
    Dispatch::new(tracing_subscriber::registry().with(lines).with(filter.with_max_level_hint(most)))
});

struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Line
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let is_warning = *event.metadata().level() == Level::WARN;
        write!(out, "{TARGET}: {}", if is_warning { "warning: " } else { "" })?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}

#[doc(hidden)]
#[inline]
pub fn emit(level: Level, event: impl FnOnce()) {
    let fallback = &*STANDARD_ERROR;
    if level <= LevelFilter::current() {
        match dispatcher::get_default(|it| it.is::<NoSubscriber>()) {
            true => dispatcher::with_default(fallback, event),
            false => event(),
        }
    }
}

/// Logs an event at a level, such as `WARN`. The rest is as in `tracing::event!`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($event:tt)*) => {{
        use $crate::logging::{emit, tracing::{Level, event}};
        emit(Level::$level, || event!(target: "stayput", Level::$level, $($event)*))
    }};
}
