//! What the device has found wrong with its caller.

use std::fmt;
use std::sync::Mutex;

use crate::lock;

/// The sort of mistake that a [`Report`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReportKind {
    /// Two accesses to the same bytes, one of them a write, that nothing orders.
    Race,
    /// Memory, staging or a stream was dropped before its work was known to have ended.
    UseAfterFree,
    /// A call that the `Backend` contract forbids. The call also fails.
    Violation,
}

/// One mistake by the device's caller.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    kind: ReportKind,
    message: String,
}

impl Report {
    /// What sort of mistake it is. Printing the report gives the details.
    pub fn kind(&self) -> ReportKind {
        self.kind
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ReportKind::Race => "race",
            ReportKind::UseAfterFree => "use after free",
            ReportKind::Violation => "contract violation",
        };
        write!(f, "{kind}: {}", self.message)
    }
}

/// The lock guards the reports that nobody has taken yet. No other is taken under it.
#[derive(Debug, Default)]
pub(crate) struct Reports(Mutex<Vec<Report>>);

impl Reports {
    /// One mistake in a loop must not use up the host's memory.
    const LIMIT: usize = 1000;

    pub(crate) fn add(&self, kind: ReportKind, message: String) {
        let mut reports = lock(&self.0);
        if reports.len() < Self::LIMIT {
            let report = Report { kind, message };
            reports.push(report.clone());
            drop(reports);
            tracing::error!(%report, "the simulated device found a mistake");
        }
    }

    pub(crate) fn take(&self) -> Vec<Report> {
        std::mem::take(&mut lock(&self.0))
    }
}
