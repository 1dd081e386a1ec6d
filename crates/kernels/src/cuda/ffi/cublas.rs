//! Batched matrix products.

use std::ffi::{c_char, c_int, c_void};

use burn::tensor::{DType, FloatDType};
use cudarc::cublas::sys::{
    cublasComputeType_t as Compute, cublasGemmAlgo_t, cublasOperation_t, cudaDataType,
};
use cudarc::driver::{CudaStream, sys::CUstream};

use super::Address;
use super::library::{api, message};
use super::memory::DeviceSlice;
use crate::base::error::{Error, Result};
use crate::base::geometry::Matrices;

api! {
    "cuBLAS", "NILAS_CUBLAS_LIBRARY", [&format!("libcublas.so.{}", cudarc::driver::sys::CUDA_VERSION / 1000), "libcublas.so"];
    fn cublasCreate_v2(*mut *mut c_void) -> c_int;
    fn cublasSetStream_v2(*mut c_void, CUstream) -> c_int;
    fn cublasGetStatusString(c_int) -> *const c_char;
    fn cublasGemmStridedBatchedEx(
        *mut c_void, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const f32,
        Address, cudaDataType, c_int, i64,
        Address, cudaDataType, c_int, i64, *const f32,
        Address, cudaDataType, c_int, i64,
        c_int, Compute, cublasGemmAlgo_t
    ) -> c_int;
}

/// A handle on our stream, kept for the life of the process.
pub struct Cublas {
    api: &'static Api,
    handle: *mut c_void,
}

// SAFETY: a handle may move between threads, and `&mut self` keeps its calls apart.
unsafe impl Send for Cublas {}

impl Cublas {
    pub fn new(stream: &CudaStream) -> Result<Self> {
        let mut cublas = Self { api: Api::get()?, handle: std::ptr::null_mut() };
        // SAFETY: the call writes one handle.
        let status = unsafe { (cublas.api.cublasCreate_v2)(&mut cublas.handle) };
        cublas.check(status)?;
        // SAFETY: both handles are live.
        let status = unsafe { (cublas.api.cublasSetStream_v2)(cublas.handle, stream.cu_stream()) };
        cublas.check(status)?;
        Ok(cublas)
    }

    /// `product = scale · a · b`.
    pub fn matmul(
        &mut self,
        [a, b]: [(&DeviceSlice, Matrices); 2],
        dtype: FloatDType,
        scale: f32,
        product: (&DeviceSlice, FloatDType),
    ) -> Result<()> {
        let (rows, depth) = a.1.dims();
        let (_, columns) = b.1.dims();
        let start = |(memory, matrices): (&DeviceSlice, Matrices)| {
            let size = DType::from(dtype).size();
            assert!(matrices.count * matrices.stride() * size <= memory.bytes());
            memory.address + (matrices.offset * size) as Address
        };
        assert!(a.1.count * rows * columns * DType::from(product.1).size() <= product.0.bytes());
        let operation = |matrices: Matrices| match matrices.transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        };
        let compute = match dtype {
            FloatDType::F32 if crate::base::tuning::Tuning::current().tf32 => {
                Compute::CUBLAS_COMPUTE_32F_FAST_TF32
            }
            _ => Compute::CUBLAS_COMPUTE_32F,
        };
        // cuBLAS is column-major, so it is asked for the transpose: b's times a's.
        // SAFETY: the handle is live, the scalars outlive the call, and the buffers fit the shapes.
        self.check(unsafe {
            (self.api.cublasGemmStridedBatchedEx)(
                self.handle,
                operation(b.1),
                operation(a.1),
                columns as c_int,
                rows as c_int,
                depth as c_int,
                &scale,
                start(b),
                data_type(dtype),
                b.1.pitch as c_int,
                b.1.stride() as i64,
                start(a),
                data_type(dtype),
                a.1.pitch as c_int,
                a.1.stride() as i64,
                &0.0,
                product.0.address,
                data_type(product.1),
                columns as c_int,
                (rows * columns) as i64,
                a.1.count as c_int,
                compute,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        })
    }

    fn check(&self, status: c_int) -> Result<()> {
        const ALLOC_FAILED: c_int = 3;
        // SAFETY: the library returns a static C string for any status.
        let text = || unsafe { message((self.api.cublasGetStatusString)(status)) };
        match status {
            0 => Ok(()),
            ALLOC_FAILED => Err(Error::OutOfMemory(format!("cuBLAS: {}", text()))),
            _ => Err(Error::Device(format!("cuBLAS failed: {}", text()))),
        }
    }
}

pub(super) fn data_type(dtype: FloatDType) -> cudaDataType {
    match dtype {
        FloatDType::F16 => cudaDataType::CUDA_R_16F,
        FloatDType::BF16 => cudaDataType::CUDA_R_16BF,
        _ => cudaDataType::CUDA_R_32F,
    }
}
