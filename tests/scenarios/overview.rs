//! What `rmqa lag`, `top`, `status` and `check` say of a group.
