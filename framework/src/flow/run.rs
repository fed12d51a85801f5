//! Messages of one reply that follow each other and fare alike are kept as one run: the first of
//! them, and their number. Work on a run costs the same whatever its length.

/// The first item of a run, from which the others can be made.
pub trait FirstOfRun: Sized {
    /// The item that is `distance` places further on.
    fn after(&self, distance: u32) -> Self;

    /// Becomes that item.
    fn advance(&mut self, distance: u32);
}

#[cfg(test)]
impl FirstOfRun for u64 {
    fn after(&self, distance: u32) -> Self {
        self + Self::from(distance)
    }

    fn advance(&mut self, distance: u32) {
        *self = self.after(distance);
    }
}
