use std::cmp::Ordering;

/// A due time given to [`due_jobs`] was negative or NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the job at index {index} has a due time that is negative or not a number")]
#[non_exhaustive]
pub struct InvalidDue {
    /// The job's place in the input, from 0.
    pub index: usize,
}

/// The jobs that are ready at `now`: those with `due <= now`, earliest first, ties in input order.
///
/// Times may be integers, floats or durations. Every due time is checked, ready or not.
///
/// ```
/// let jobs = [("c", 3), ("later", 4), ("a", 1), ("d", 3)];
/// assert_eq!(tower_reprise::due_jobs(jobs, 3)?, ["a", "c", "d"]);
/// # Ok::<(), tower_reprise::InvalidDue>(())
/// ```
pub fn due_jobs<J, T>(jobs: impl IntoIterator<Item = (J, T)>, now: T) -> Result<Vec<J>, InvalidDue>
where
    T: PartialOrd + Default,
{
    let mut ready = Vec::new();
    for (index, (job, due)) in jobs.into_iter().enumerate() {
        if due.partial_cmp(&T::default()).is_none_or(Ordering::is_lt) {
            return Err(InvalidDue { index });
        }
        if due <= now {
            ready.push((job, due));
        }
    }
    ready.sort_by(|(_, a), (_, b)| a.partial_cmp(b).unwrap_or(Ordering::Equal));
    Ok(ready.into_iter().map(|(job, _)| job).collect())
}
