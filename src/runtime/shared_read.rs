//! A costly read that many callers want at about the same time.

use crate::model::Fault;
use std::time::Duration;
use tokio::{sync::Mutex, time::Instant};

pub struct SharedRead<T>(Mutex<Option<Read<T>>>);

struct Read<T> {
    answer: Result<T, Fault>,
    began: Instant,
    ended: Instant,
}

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> SharedRead<T> {
    /// The answer of a read that began at most `age` before this call. A failure goes only to those who waited for it.
    pub async fn within(&self, age: Duration, read: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        match &*last {
            Some(Read { answer: Ok(answer), began, .. }) if *began + age >= asked => return Ok(answer.clone()),
            Some(Read { answer: Err(fault), ended, .. }) if *ended > asked => return Err(fault.clone()),
            Some(_) | None => {}
        }
        let began = Instant::now();
        let answer = read.await;
        last.insert(Read { answer, began, ended: Instant::now() }).answer.clone()
    }
}
