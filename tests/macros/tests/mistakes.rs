//! The compile error for each mistake. After a change, run with `TRYBUILD=overwrite` and read the
//! diff of the `.stderr` files.

#[test]
fn the_macros_point_at_the_mistake_and_give_the_fix() {
    trybuild::TestCases::new().compile_fail("tests/macro_errors/*.rs");
}

#[test]
#[rustversion::attr(not(stable(1.95)), ignore = "pinned to the wording of Rust 1.95")]
fn the_compiler_points_at_the_wrong_type_and_gives_the_fix() {
    trybuild::TestCases::new().compile_fail("tests/type_errors/*.rs");
}
