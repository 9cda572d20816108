//! A value that is handed out once its event has succeeded.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::Event;
use crate::{Error, Result};

/// A value on its way, such as a download. Nothing can see it before it is whole.
///
/// Dropping this abandons the value and cancels nothing.
#[must_use = "the value is only reached by `wait`, `.await` or `on_done`"]
pub struct Pending<T> {
    event: Event,
    value: Option<T>,
}

impl<T> Pending<T> {
    pub(crate) fn new(event: Event, value: T) -> Self {
        Self { event, value: Some(value) }
    }

    /// Changes the value without looking at what is still being written.
    pub(crate) fn map<U>(mut self, change: impl FnOnce(T) -> Result<U>) -> Result<Pending<U>> {
        let value = change(self.take()?)?;
        Ok(Pending::new(self.event, value))
    }

    /// The event to poll, or to wait for with a timeout.
    pub fn event(&self) -> &Event {
        &self.event
    }

    /// Blocks until the value is there.
    pub fn wait(mut self) -> Result<T> {
        self.event.wait()?;
        self.take()
    }

    /// Runs `callback` with the value, as [`Event::on_done`] does.
    pub fn on_done(self, callback: impl FnOnce(Result<T>) + Send + 'static)
    where
        T: Send + 'static,
    {
        self.event.clone().on_done(move |_| callback(self.wait()));
    }

    fn take(&mut self) -> Result<T> {
        self.value.take().ok_or_else(|| Error::invalid("this future has already given its value"))
    }
}

// The value is never pinned.
impl<T> Unpin for Pending<T> {}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Poll::Ready(ready!(self.event.poll(context)).and_then(|()| self.take()))
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Pending<()>;

    fn into_future(self) -> Pending<()> {
        Pending::new(self, ())
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.event).finish()
    }
}
