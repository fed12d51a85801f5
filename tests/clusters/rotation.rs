//! Access keys and certificates that change while an app runs.
