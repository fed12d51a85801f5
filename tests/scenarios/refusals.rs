//! What a member does and says when a broker refuses it, or an operator pauses it.
