//! Host values, borrowed or owned.
