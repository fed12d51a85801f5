//! What `rmqa` says where access control forbids an action.
