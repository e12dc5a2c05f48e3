//! Boilerplate that several modules share.

/// Declares a public enum whose variants each have a name for reports, logs and metrics.
macro_rules! named_enum {
    ($(#[$doc:meta])* $enum:ident { $($(#[$about:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $enum {
            $($(#[$about])* $variant,)*
        }

        impl $enum {
            /// The name used in reports, logs and metrics.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

/// Implements a `Debug` that shows only the fields given here, since the others may be secret.
macro_rules! partial_debug {
    ($type:ident $(<$($generic:tt $(: $bound:path)?),*>)? $(, |$this:ident| $($field:ident: $value:expr),*)?) => {
        impl$(<$($generic $(: $bound)?),*>)? std::fmt::Debug for $type$(<$($generic),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $(let $this = self;)?
                f.debug_struct(stringify!($type))
                    $($(.field(stringify!($field), &$value))*)?
                    .finish_non_exhaustive()
            }
        }
    };
}
