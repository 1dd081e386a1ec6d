//! Files that are whole or absent. Like [`internal`](crate::internal), this is no part of the API.

pub(crate) mod atomic;
mod hash;
mod home;
pub(crate) mod tensor_reader;
pub(crate) mod tensors;
mod text;

pub use atomic::{check_local, check_writable, publish, write};
pub use hash::hash_file;
pub use home::expand_home;
pub use tensors::{TensorFile, read_header, read_tensors, write_tensors};
pub use text::read_text;
