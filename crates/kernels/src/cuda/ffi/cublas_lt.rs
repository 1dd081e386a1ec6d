//! Matrix products with a choice of algorithm, a bias and a wider result.
//!
//! `cudarc` has these types only behind a feature, which would rebuild all of Burn.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use burn::tensor::DType;
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::{cublasComputeType_t as Compute, cudaDataType};
use cudarc::driver::{CudaStream, sys::CUstream};
use nilas_compile::Fp8;
use nilas_compile::plan::{Matrices, Product};

use super::Address;
use super::library::{api, message};
use super::memory::DeviceSlice;
use crate::base::error::{Error, Result};

type Opaque = *mut c_void;
type Setter = unsafe extern "C" fn(Opaque, u32, *const c_void, usize) -> c_int;
type Destructor = unsafe extern "C" fn(Opaque) -> c_int;

// The variable may also name cuBLAS itself, through which these functions are found.
api! {
    "cuBLASLt", Cublas, "NILAS_CUBLAS_LIBRARY", [&format!("libcublasLt.so.{}", cudarc::driver::sys::CUDA_VERSION / 1000), "libcublasLt.so", "libcublasLt.so.12"];
    fn cublasLtCreate(*mut Opaque) -> c_int;
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetStatusString(c_int) -> *const c_char;
    fn cublasLtMatmulDescCreate(*mut Opaque, Compute, cudaDataType) -> c_int;
    fn cublasLtMatmulDescDestroy(Opaque) -> c_int;
    fn cublasLtMatmulDescSetAttribute(Opaque, u32, *const c_void, usize) -> c_int;
    fn cublasLtMatrixLayoutCreate(*mut Opaque, cudaDataType, u64, u64, i64) -> c_int;
    fn cublasLtMatrixLayoutDestroy(Opaque) -> c_int;
    fn cublasLtMatrixLayoutSetAttribute(Opaque, u32, *const c_void, usize) -> c_int;
    fn cublasLtMatmulPreferenceCreate(*mut Opaque) -> c_int;
    fn cublasLtMatmulPreferenceDestroy(Opaque) -> c_int;
    fn cublasLtMatmulPreferenceSetAttribute(Opaque, u32, *const c_void, usize) -> c_int;
    fn cublasLtMatmulAlgoGetHeuristic(Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, c_int, *mut Algorithm, *mut c_int) -> c_int;
    fn cublasLtMatmulAlgoCheck(Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, *const Algorithm, *mut Algorithm) -> c_int;
    fn cublasLtMatmul(
        Opaque, Opaque, *const f32, Address, Opaque, Address, Opaque, *const f32, Address, Opaque, Address, Opaque,
        *const Algorithm, Address, usize, CUstream
    ) -> c_int;
}

// Attributes and values of `cublasLt.h`.
const TRANSPOSES: [u32; 2] = [3, 4];
const EPILOGUE: u32 = 7;
const WITH_BIAS: u32 = 4;
const BIAS_POINTER: u32 = 8;
const SCALE_POINTERS: [u32; 2] = [17, 18];
const FAST_ACCUMULATION: u32 = 25;
const BIAS_TYPE: u32 = 26;
const BATCH_COUNT: u32 = 5;
const BATCH_STRIDE: u32 = 6;
const WORKSPACE_BYTES: u32 = 1;
const REDUCTION_SCHEMES: u32 = 3;
const IN_COMPUTE_TYPE: u32 = 2;
const ALIGNMENTS: [u32; 4] = [5, 6, 7, 8];

/// `cublasLtMatmulHeuristicResult_t`, which starts with the algorithm.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Algorithm {
    settings: [u64; 8],
    workspace_bytes: usize,
    status_and_reserved: [u64; 3],
}

impl Api {
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static C string for any status.
        let text = unsafe { message((self.cublasLtGetStatusString)(status)) };
        Err(Error::Device(format!("cuBLASLt failed: {text}")))
    }
}

/// A descriptor of any kind.
struct Descriptor {
    api: &'static Api,
    handle: Opaque,
    set: Setter,
    destroy: Destructor,
}

// SAFETY: a descriptor may move between threads, and its owner's lock keeps its calls apart.
unsafe impl Send for Descriptor {}

impl Descriptor {
    fn new(create: impl Fn(*mut Opaque) -> c_int, calls: (Setter, Destructor)) -> Result<Self> {
        let api = Api::get()?;
        let mut handle = null_mut();
        api.check(create(&mut handle))?;
        Ok(Self { api, handle, set: calls.0, destroy: calls.1 })
    }

    fn set<T: Copy>(&self, attribute: u32, value: T) -> Result<()> {
        // SAFETY: the descriptor is live, and the library checks the value's size and copies it.
        self.api.check(unsafe {
            (self.set)(self.handle, attribute, (&raw const value).cast(), size_of::<T>())
        })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and this is its only owner.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// A handle and its workspace, kept for the life of the process.
pub struct CublasLt {
    api: &'static Api,
    handle: Opaque,
    workspace: DeviceSlice,
}

// SAFETY: a handle may move between threads, and its owner's lock keeps its calls apart.
unsafe impl Send for CublasLt {}

/// A product in cuBLASLt's terms. That is column-major, so it is the transpose: the right factor's
/// times the left one's.
pub struct Described {
    product: Product,
    operation: Descriptor,
    /// The right factor's, the left one's and the result's.
    layouts: [Descriptor; 3],
}

/// The memory of a plan's [`Matmul`](nilas_compile::plan::Matmul).
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub factors: [&'a DeviceSlice; 2],
    pub scales: Option<[&'a DeviceSlice; 2]>,
    pub bias: Option<&'a DeviceSlice>,
    pub result: &'a DeviceSlice,
}

impl CublasLt {
    pub fn new(workspace: DeviceSlice) -> Result<Self> {
        let api = Api::get()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        api.check(unsafe { (api.cublasLtCreate)(&mut handle) })?;
        Ok(Self { api, handle, workspace })
    }

    pub fn describe(&self, product: Product, tf32: bool) -> Result<Described> {
        let api = self.api;
        let is_f32 = product.dtype.size() == 4;
        let compute = if tf32 && is_f32 {
            Compute::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            Compute::CUBLAS_COMPUTE_32F
        };
        // SAFETY: the call writes one handle.
        let create = |handle| unsafe {
            (api.cublasLtMatmulDescCreate)(handle, compute, cudaDataType::CUDA_R_32F)
        };
        let calls = (api.cublasLtMatmulDescSetAttribute, api.cublasLtMatmulDescDestroy);
        let operation = Descriptor::new(create, calls)?;
        let [left, right] = product.factors;
        for (attribute, factor) in TRANSPOSES.into_iter().zip([right, left]) {
            let kind = if factor.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
            operation.set(attribute, kind as i32)?;
        }
        if product.has_bias {
            operation.set(EPILOGUE, WITH_BIAS)?;
            // The heuristic reads only the alignment of this.
            operation.set(BIAS_POINTER, self.workspace.address + 16)?;
        }
        if let Some(formats) = product.fp8 {
            for attribute in SCALE_POINTERS {
                operation.set(attribute, self.workspace.address)?;
            }
            if product.has_bias {
                operation.set(BIAS_TYPE, data_type(product.dtype) as i32)?;
            }
            // As in Transformer Engine, only the forward pass may sum with fewer digits.
            operation.set(FAST_ACCUMULATION, i8::from(formats == [Fp8::E4M3; 2]))?;
        }
        let layout = |matrices: Matrices, [rows, columns]: [usize; 2], kind| -> Result<_> {
            let lens = if matrices.is_transposed { [rows, columns] } else { [columns, rows] };
            let ([inner, outer], pitch) = (lens.map(|len| len as u64), matrices.pitch as i64);
            // SAFETY: the call writes one handle.
            let create = |handle| unsafe {
                (api.cublasLtMatrixLayoutCreate)(handle, kind, inner, outer, pitch)
            };
            let calls = (api.cublasLtMatrixLayoutSetAttribute, api.cublasLtMatrixLayoutDestroy);
            let layout = Descriptor::new(create, calls)?;
            if product.batch > 1 {
                layout.set(BATCH_COUNT, product.batch as i32)?;
                layout.set(BATCH_STRIDE, matrices.stride as i64)?;
            }
            Ok(layout)
        };
        let Product { rows, columns, depth, dtype, .. } = product;
        let result =
            Matrices { offset: 0, stride: rows * columns, pitch: columns, is_transposed: false };
        let kinds = product.fp8.map_or([data_type(dtype); 2], |formats| formats.map(byte_type));
        let layouts = [
            layout(right, [depth, columns], kinds[1])?,
            layout(left, [rows, depth], kinds[0])?,
            layout(result, [rows, columns], data_type(product.result_dtype))?,
        ];
        Ok(Described { product, operation, layouts })
    }

    /// Up to `most` algorithms that sum in `f32` and in a fixed order, the most promising first.
    pub fn suggestions(&self, described: &Described, most: usize) -> Result<Vec<Algorithm>> {
        let api = self.api;
        // SAFETY: the call writes one handle.
        let create = |handle| unsafe { (api.cublasLtMatmulPreferenceCreate)(handle) };
        let calls = (api.cublasLtMatmulPreferenceSetAttribute, api.cublasLtMatmulPreferenceDestroy);
        let wishes = Descriptor::new(create, calls)?;
        wishes.set(WORKSPACE_BYTES, self.workspace.bytes() as u64)?;
        wishes.set(REDUCTION_SCHEMES, IN_COMPUTE_TYPE)?;
        let Product { factors: [left, right], dtype, .. } = described.product;
        for (attribute, offset) in ALIGNMENTS.into_iter().zip([right.offset, left.offset, 0, 0]) {
            wishes.set(attribute, 1u32 << (offset * dtype.size()).trailing_zeros().min(5))?;
        }
        let mut found = vec![Algorithm::default(); most];
        let (suggest, mut count) = (api.cublasLtMatmulAlgoGetHeuristic, 0);
        let (operation, to) = (described.operation.handle, found.as_mut_ptr());
        let [a, b, c] = described.layouts.each_ref().map(|layout| layout.handle);
        // SAFETY: the handles are live, and the call writes at most `most` results.
        api.check(unsafe {
            suggest(self.handle, operation, a, b, c, c, wishes.handle, most as _, to, &mut count)
        })?;
        found.truncate(count as usize);
        Ok(found)
    }

    /// Whether an algorithm that was suggested for other sizes can compute this product too.
    pub fn supports(&self, described: &Described, algorithm: &Algorithm) -> bool {
        let (check, operation) = (self.api.cublasLtMatmulAlgoCheck, described.operation.handle);
        let [a, b, c] = described.layouts.each_ref().map(|layout| layout.handle);
        let mut needs = Algorithm::default();
        // SAFETY: the handles are live, and the call writes one result.
        let status = unsafe { check(self.handle, operation, a, b, c, c, algorithm, &mut needs) };
        status == 0 && needs.workspace_bytes <= self.workspace.bytes()
    }

    pub fn multiply(
        &self,
        stream: &CudaStream,
        (described, algorithm): (&Described, &Algorithm),
        Operands { factors: [left, right], scales, bias, result }: Operands,
    ) -> Result<()> {
        let product = described.product;
        for (attribute, scale) in SCALE_POINTERS.into_iter().zip(scales.iter().flatten().rev()) {
            described.operation.set(attribute, scale.address)?;
        }
        if let Some(bias) = bias {
            described.operation.set(BIAS_POINTER, bias.address)?;
        }
        assert!(
            product.batch * product.rows * product.columns * product.result_dtype.size()
                <= result.bytes()
        );
        let start = |memory: &DeviceSlice, side: usize| {
            memory.address + (product.factors[side].offset * product.dtype.size()) as Address
        };
        let [a, b, c] = described.layouts.each_ref().map(|layout| layout.handle);
        // SAFETY: the handles are live, the scalars outlive the call, and the buffers fit the layouts.
        self.api.check(unsafe {
            (self.api.cublasLtMatmul)(
                self.handle,
                described.operation.handle,
                &1.0,
                start(right, 1),
                a,
                start(left, 0),
                b,
                &0.0,
                result.address,
                c,
                result.address,
                c,
                algorithm,
                self.workspace.address,
                self.workspace.bytes(),
                stream.cu_stream(),
            )
        })
    }
}

fn data_type(dtype: DType) -> cudaDataType {
    match dtype {
        DType::F16 => cudaDataType::CUDA_R_16F,
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        _ => cudaDataType::CUDA_R_32F,
    }
}

fn byte_type(format: Fp8) -> cudaDataType {
    match format {
        Fp8::E4M3 => cudaDataType::CUDA_R_8F_E4M3,
        Fp8::E5M2 => cudaDataType::CUDA_R_8F_E5M2,
    }
}

/// As 10,000 · major + 100 · minor + patch.
pub fn version() -> Result<usize> {
    // SAFETY: the call takes nothing.
    Api::get().map(|api| unsafe { (api.cublasLtGetVersion)() })
}
