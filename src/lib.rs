//! segmill keeps an Apache Druid datasource, or a PostgreSQL table, equal to a SQL source, one time chunk at a time.
//!
//! `run/ingest.rs` tells the story of a load. Modules import only from the groups below their own.

#![forbid(unsafe_code)]

// Entry
pub mod cli;
pub mod service;

// Flow
pub mod run;

// Steps
pub mod ledger;
pub mod merge;
pub mod shape;
pub mod source;
pub mod stage;
pub mod superset;
pub mod target;

// Parts
pub mod druid;
pub mod format;
pub mod postgres;
pub mod segment;
pub mod spill;
pub mod store;
pub mod transform;

// Words
pub mod error;
pub mod figures;
pub mod interval;
pub mod job;
pub mod part;
pub mod progress;
pub mod query;
pub mod schema;
pub mod stop;
pub mod threads;
pub mod tls;
pub mod version;
pub mod web;
