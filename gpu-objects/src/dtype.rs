//! Element types: every one that safetensors has, and the Rust types that can view them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use stayput_cpu_kernels::floats::Float;

use crate::TensorError;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $bits:literal, $stored:ident;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The size of one element, in bits.
            pub const fn bits(self) -> usize {
                match self { $(Self::$variant => $bits,)* }
            }

            pub(crate) fn to_stored(self) -> safetensors::Dtype {
                match self { $(Self::$variant => safetensors::Dtype::$stored,)* }
            }

            pub(crate) fn from_stored(stored: safetensors::Dtype) -> Option<Self> {
                Self::ALL.iter().copied().find(|dtype| dtype.to_stored() == stored)
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $name,)* })
            }
        }
    };
}

dtypes! {
    /// One byte, 0 or 1.
    Bool = "bool", 8, BOOL;
    /// 4-bit float, two to a byte.
    F4 = "f4", 4, F4;
    /// 6-bit float with 2 exponent bits, four to three bytes.
    F6E2M3 = "f6_e2m3", 6, F6_E2M3;
    /// 6-bit float with 3 exponent bits, four to three bytes.
    F6E3M2 = "f6_e3m2", 6, F6_E3M2;
    /// `u8`.
    U8 = "u8", 8, U8;
    /// `i8`.
    I8 = "i8", 8, I8;
    /// 8-bit float with 5 exponent bits.
    F8E5M2 = "f8_e5m2", 8, F8_E5M2;
    /// 8-bit float with 4 exponent bits.
    F8E4M3 = "f8_e4m3", 8, F8_E4M3;
    /// 8-bit power of two.
    F8E8M0 = "f8_e8m0", 8, F8_E8M0;
    /// 8-bit float with 4 exponent bits, no infinity and no negative zero.
    F8E4M3Fnuz = "f8_e4m3fnuz", 8, F8_E4M3FNUZ;
    /// 8-bit float with 5 exponent bits, no infinity and no negative zero.
    F8E5M2Fnuz = "f8_e5m2fnuz", 8, F8_E5M2FNUZ;
    /// `i16`.
    I16 = "i16", 16, I16;
    /// `u16`.
    U16 = "u16", 16, U16;
    /// IEEE half precision.
    F16 = "f16", 16, F16;
    /// Brain float.
    BF16 = "bf16", 16, BF16;
    /// `i32`.
    I32 = "i32", 32, I32;
    /// `u32`.
    U32 = "u32", 32, U32;
    /// `f32`.
    F32 = "f32", 32, F32;
    /// A complex number, viewed as `[f32; 2]`: real, then imaginary.
    C64 = "c64", 64, C64;
    /// `f64`.
    F64 = "f64", 64, F64;
    /// `i64`.
    I64 = "i64", 64, I64;
    /// `u64`.
    U64 = "u64", 64, U64;
}

impl DType {
    /// Whether several elements share a byte. Such a tensor is always contiguous.
    pub(crate) fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// As a type that can be cast. The error says that it cannot become `asked`.
    pub(crate) fn as_float(self, asked: Self) -> Result<Float, TensorError> {
        match self {
            Self::F16 => Ok(Float::F16),
            Self::BF16 => Ok(Float::BF16),
            Self::F32 => Ok(Float::F32),
            Self::F64 => Ok(Float::F64),
            actual => Err(TensorError::DType { actual, asked }),
        }
    }

    /// The size of an element that is not packed, which is also its alignment.
    pub(crate) fn size_bytes(self) -> usize {
        self.bits().div_ceil(8)
    }
}

/// A Rust type that views the elements of one [`DType`].
///
/// Floats of eight bits or fewer have none; read those with
/// [`Tensor::as_bytes`](crate::Tensor::as_bytes). The trait is sealed.
pub trait Element: sealed::Cast + Copy + Send + Sync + 'static {
    /// The element type that this Rust type views.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    /// Casts aligned bytes; `None` when they are not values of the type.
    pub trait Cast: bytemuck::NoUninit {
        fn cast(bytes: &[u8]) -> Option<&[Self]>;
        fn cast_mut(bytes: &mut [u8]) -> Option<&mut [Self]>;
    }
}

macro_rules! elements {
    ($($casts:path { $($rust:ty => $dtype:ident),* })*) => {$($(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Cast for $rust {
            fn cast(bytes: &[u8]) -> Option<&[Self]> {
                use $casts as casts;
                if bytes.is_empty() { Some(&[]) } else { casts::try_cast_slice(bytes).ok() }
            }

            fn cast_mut(bytes: &mut [u8]) -> Option<&mut [Self]> {
                use $casts as casts;
                if bytes.is_empty() { Some(&mut []) } else { casts::try_cast_slice_mut(bytes).ok() }
            }
        }
    )*)*};
}

elements! {
    bytemuck {
        u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64,
        f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, [f32; 2] => C64
    }
    bytemuck::checked { bool => Bool }
}
