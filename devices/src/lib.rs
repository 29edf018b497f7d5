//! Element types and buffers for tensors.
