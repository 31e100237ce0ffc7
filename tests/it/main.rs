//! Every integration test, in one binary so that it is linked once.
//!
//! Tests that need services are ignored by plain `cargo test`. `scripts/test` starts the services and runs them.

mod clusters;
mod combining;
mod differential;
mod direct;
mod druid27;
mod engines;
mod faults;
mod files;
mod first_job;
mod groups;
mod histories;
mod jobs;
mod layers;
mod leases;
mod limits;
mod manual;
mod partitions;
mod postgres;
mod repairs;
mod restarts;
mod schedules;
mod secrets;
mod service;
mod shards;
mod snapshots;
mod sources;
mod staging;
mod superset;
mod support;
mod sweep;
mod tables;
mod upserts;
mod values;
