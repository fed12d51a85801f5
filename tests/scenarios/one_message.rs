//! Finding one message, setting it aside, and retrying it now.
