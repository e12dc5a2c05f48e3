use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

/// A closure that the user supplied, in a form that lets its holder derive `Clone` and `Debug`.
pub(crate) struct UserFn<F: ?Sized>(pub(crate) Arc<F>);

impl<F: ?Sized> Clone for UserFn<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> Deref for UserFn<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.0
    }
}

impl<F: ?Sized> fmt::Debug for UserFn<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("closure")
    }
}
