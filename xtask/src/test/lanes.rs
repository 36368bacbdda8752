//! Runs jobs side by side, so that those that wait leave the processors to one that computes.

use std::sync::{Mutex, mpsc};
use std::thread;

/// What a job spends most of its time on.
#[derive(Clone, Copy)]
pub enum Load {
    Waits,
    Computes,
}

impl Load {
    /// How many such jobs run at once. A second one that computes would gain no time, and could
    /// starve scenarios past their deadlines.
    fn lanes(self) -> usize {
        match self {
            Self::Waits => 2,
            Self::Computes => 1,
        }
    }
}

/// Starts the jobs of each load in their order, and returns the results in the order of `jobs`.
/// The iterator may take its time over a job: the earlier ones run meanwhile.
pub fn run<T: Send>(jobs: impl IntoIterator<Item = (Load, impl FnOnce() -> T + Send)>) -> Vec<T> {
    let (waiting, computing) = (mpsc::channel(), mpsc::channel());
    let queues = [
        (Load::Waits, Mutex::new(waiting.1)),
        (Load::Computes, Mutex::new(computing.1)),
    ];
    let results = Mutex::new(Vec::new());
    thread::scope(|scope| {
        // Moved here, so that the queues close when the last job is in.
        let (waiting, computing) = (waiting.0, computing.0);
        for (load, queue) in &queues {
            for _ in 0..load.lanes() {
                scope.spawn(|| work_off(queue, &results));
            }
        }
        for (index, (load, job)) in jobs.into_iter().enumerate() {
            let queue = match load {
                Load::Waits => &waiting,
                Load::Computes => &computing,
            };
            queue.send((index, job)).expect("the queues are open");
        }
    });
    let mut results = results.into_inner().expect("no job has panicked");
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Runs one job after another until the queue is closed and empty.
fn work_off<T>(
    queue: &Mutex<mpsc::Receiver<(usize, impl FnOnce() -> T)>>,
    results: &Mutex<Vec<(usize, T)>>,
) {
    let next = || queue.lock().ok()?.recv().ok();
    while let Some((index, job)) = next() {
        let result = job();
        let mut results = results.lock().expect("no job holds this lock");
        results.push((index, result));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Condvar;
    use std::time::Duration;

    use super::*;

    #[test]
    fn two_jobs_that_wait_run_beside_one_that_computes() {
        let (started, changed) = (Mutex::new(0), Condvar::new());
        let meets_the_others = || {
            let mut count = started.lock().unwrap();
            *count += 1;
            changed.notify_all();
            let patience = Duration::from_secs(60);
            let waited = changed.wait_timeout_while(count, patience, |count| *count < 3);
            !waited.unwrap().1.timed_out()
        };
        let loads = [Load::Waits, Load::Computes, Load::Waits];

        assert_eq!(run(loads.map(|load| (load, meets_the_others))), [true; 3]);
    }

    #[test]
    fn jobs_that_compute_take_turns() {
        let processors = &Mutex::new(());
        let job = |number| {
            move || {
                let turn = processors.try_lock();
                thread::sleep(Duration::from_millis(10));
                turn.is_ok().then_some(number)
            }
        };
        let jobs = [1, 2, 3].map(|number| (Load::Computes, job(number)));

        assert_eq!(run(jobs), [1, 2, 3].map(Some));
    }
}
