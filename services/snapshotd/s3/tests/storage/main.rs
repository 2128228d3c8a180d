//! One suite for both sides of the seam: a directory with the embedded records, and MinIO with etcd.

mod bucket;
mod catalog;
mod collection;
mod s3;
mod world;

macro_rules! on_both {
    ($($module:ident::$test:ident,)*) => {
        mod embedded {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                crate::$module::$test(crate::world::World::embedded()).await
            })*
        }
        mod cluster {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                crate::$module::$test(crate::world::World::cluster().await).await
            })*
        }
    };
}

on_both! {
    bucket::layers_of_any_size_come_back_by_any_range,
    bucket::a_write_that_breaks_or_is_abandoned_leaves_nothing,
    bucket::a_bucket_serves_only_the_records_that_marked_it,
    catalog::nothing_deleted_or_unleased_is_published,
    catalog::a_kept_checkpoint_leaves_its_lease_and_takes_its_name,
    collection::layers_go_with_their_last_name_and_no_sooner,
    collection::a_name_that_moves_between_records_is_never_missed,
}
