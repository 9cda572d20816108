//! What a run gives back.

use std::fmt;

/// How a case ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It ran, and found nothing wrong.
    Passed,
    /// It found a fault, panicked or hung.
    Failed,
    /// It could not run, and so shows nothing.
    Skipped,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
        })
    }
}

/// The result of one case on one device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CaseResult {
    pub(crate) device: String,
    pub(crate) subject: &'static str,
    pub(crate) case: String,
    pub(crate) rule: &'static str,
    pub(crate) outcome: Outcome,
    pub(crate) reason: Option<String>,
}

impl CaseResult {
    /// The device, such as `vulkan:0`. For a copy between two devices it is the source, and the
    /// case's name ends with the destination.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The group that the case belongs to, such as `events`.
    pub fn subject(&self) -> &str {
        self.subject
    }

    /// The case's name, which starts with its subject: `events::poll_waits_for_the_work`.
    pub fn case(&self) -> &str {
        &self.case
    }

    /// The rule that the case checks, such as `B8`; after a failure, the one that was broken.
    pub fn rule(&self) -> &str {
        self.rule
    }

    /// How it ended.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// Why it failed or was skipped.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }
}

impl fmt::Display for CaseResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}::{} {}", self.device, self.case, self.outcome)?;
        self.reason.iter().try_for_each(|reason| write!(f, ": {reason}"))
    }
}

/// Where a run stands, each time that a case ends.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The case that has just ended.
    pub result: &'a CaseResult,
    /// How many have ended, this one included.
    pub done: usize,
    /// How many the run has.
    pub total: usize,
}
