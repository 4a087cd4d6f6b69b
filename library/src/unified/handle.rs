//! Handles: text that names a table without holding it.

use std::fmt::Write;

use stayput_actor_core::Error;
use stayput_actor_core::internal::Address;

use super::error::Result;
use super::{TableError, UnifiedTensor};

const PREFIX: &str = "stayput-table-";
const VERSION: &str = "1";

impl UnifiedTensor {
    /// A line of text from which any process of the cluster can [open](Self::open) this table. It
    /// can be stored anywhere, and does not keep the table alive.
    pub fn export(&self) -> Result<String> {
        let empty = || TableError::usage("a table with no shards has no handle; append one first");
        let address = Address::of(self.root.as_ref().ok_or_else(empty)?);
        let mut handle = format!("{PREFIX}{VERSION}:");
        for byte in postcard::to_stdvec(&address).expect("an address serializes") {
            write!(handle, "{byte:02x}").expect("a string takes it");
        }
        Ok(handle)
    }

    /// The table that a handle names, or [`TableError::Gone`] if its last holder has gone. Cancel
    /// safe.
    pub async fn open(handle: &str) -> Result<Self> {
        let root = parse(handle)?.hold().await.map_err(|error| match error {
            Error::Lost { .. } | Error::Died { .. } => TableError::Gone { cause: error.into() },
            other => other.into(),
        })?;
        Ok(Self { plan: (&root).await?, root: Some(root), opened: Default::default() })
    }
}

fn parse(handle: &str) -> Result<Address> {
    let malformed = || TableError::usage("that is no table's handle; pass all that export() gave");
    let parts = handle.trim().strip_prefix(PREFIX).and_then(|rest| rest.split_once(':'));
    let (version, digits) = parts.ok_or_else(malformed)?;
    if version != VERSION {
        return Err(TableError::usage(format!(
            "the handle is of version {version:.16}, and this program reads version {VERSION}"
        )));
    }
    let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    let bytes: Option<Vec<_>> = (0..digits.len()).step_by(2).map(byte).collect();
    match postcard::take_from_bytes(&bytes.ok_or_else(malformed)?) {
        Ok((address, [])) => Ok(address),
        _ => Err(malformed()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        /// An address takes more than 16 bytes, so none of these can be one.
        #[test]
        fn short_or_foreign_text_is_refused(text in "(stayput-table-[012]?:?)?([0-9a-f]{0,32}|\\PC{0,16})") {
            let is_refused = matches!(parse(&text), Err(TableError::Usage { .. }));
            prop_assert!(is_refused);
        }
    }
}
