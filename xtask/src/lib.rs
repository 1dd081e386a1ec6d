//! The workspace's chores
