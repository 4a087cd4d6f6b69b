//! Errors that no code takes apart: each kind is a type, and holds the words for the user.

/// Defines an error that holds its cause and its fix, and that the listed errors turn into.
///
/// It is encoded as its text.
#[doc(hidden)]
#[macro_export]
macro_rules! explained_error {
    ($(#[$doc:meta])* $vis:vis struct $name:ident $(: $($cause:ty),+)?;) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, ::serde::Serialize, ::serde::Deserialize)]
        #[serde(transparent)]
        $vis struct $name(String);

        impl ::std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl ::std::error::Error for $name {}

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(&self.0)
            }
        }

        impl From<$name> for String {
            fn from(error: $name) -> Self {
                error.0
            }
        }

        $crate::explained_error!(@from $name: String, &str $($(, $cause)+)?);
    };
    (@from $name:ident: $($cause:ty),+) => {$(
        impl From<$cause> for $name {
            fn from(cause: $cause) -> Self {
                Self(cause.into())
            }
        }
    )+};
}

explained_error! {
    /// A native library, or a kind of device, cannot be used in this process.
    pub struct Unavailable;
}
