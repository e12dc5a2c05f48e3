//! Keeps what few requests need off the path of the others.

/// A box that is usually absent. It is one pointer wide, and dropping an absent one takes one test:
/// the code that drops a `T` is not inlined into its holder's.
pub(crate) struct Rare<T>(pub Option<Box<T>>);

impl<T> Drop for Rare<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(present) = self.0.take() {
            drop_out_of_line(present);
        }
    }
}

#[cold]
#[inline(never)]
fn drop_out_of_line<T>(_: T) {}
