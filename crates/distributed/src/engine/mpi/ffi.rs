//! MPI's C functions, loaded at run time. Its three ABIs differ in their handles and constants.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};

use burn::tensor::{DType, bf16};
use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};
use nilas_core::{Error, Result};

use super::request::{Pause, await_request};

type Pointer = *mut c_void;

/// `MPI_COMM_WORLD`. No slice may be longer than `i32::MAX`.
pub trait World {
    /// This rank, and the number of ranks.
    fn place(&self) -> [usize; 2];
    fn all_gather(&mut self, own: &[u8], pause: Pause) -> Result<Vec<u8>>;
    fn sum(&mut self, values: &mut [u8], dtype: DType, pause: Pause) -> Result<()>;
    fn broadcast(&mut self, values: &mut [u8], root: usize, pause: Pause) -> Result<()>;
    /// Within runs of `group` ranks. All ranks must be known to have come to the call.
    fn gather_shards(
        &mut self,
        group: usize,
        shard: &[u8],
        whole: &mut [u8],
        pause: Pause,
    ) -> Result<()>;
    /// Likewise.
    fn scatter_sum(
        &mut self,
        group: usize,
        whole: (&[u8], DType),
        shard: &mut [u8],
        pause: Pause,
    ) -> Result<()>;
    fn finalize(&mut self);
}

pub struct Library(&'static unix::Library);

/// The values of `mpi.h`, for handles of the type `H`.
#[derive(Clone, Copy)]
struct Constants<H> {
    world: H,
    errors_return: H,
    sum: H,
    byte: H,
    uint16: H,
    float: H,
    double: H,
    in_place: isize,
    status_ignore: usize,
    thread_funneled: c_int,
}

impl<H> Constants<H> {
    fn new(
        [world, errors_return, sum, byte, uint16, float, double]: [H; 7],
        in_place: isize,
        status_ignore: usize,
        thread_funneled: c_int,
    ) -> Self {
        Self {
            world,
            errors_return,
            sum,
            byte,
            uint16,
            float,
            double,
            in_place,
            status_ignore,
            thread_funneled,
        }
    }
}

impl Library {
    pub fn open(file: &str) -> std::result::Result<Self, String> {
        // SAFETY: opening runs the initializers of the user's MPI. Open MPI's plug-ins need its symbols global.
        let library = unsafe { unix::Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL) };
        let explain = |error: libloading::Error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        };
        library.map(|library| Self(Box::leak(Box::new(library)))).map_err(explain)
    }

    /// # Safety
    /// `T` is a pointer to what the symbol names.
    unsafe fn get<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.0.get::<T>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| {
            Error::failed(format!("the MPI library has no {name}; MPI 3 or later is needed"))
        })
    }

    fn has_standard_abi(&self) -> bool {
        let [mut major, mut minor] = [-1; 2];
        // SAFETY: this is the function's signature, and it may be called before MPI starts.
        unsafe {
            if let Ok(version) = self
                .get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("MPI_Abi_get_version")
            {
                version(&mut major, &mut minor);
            }
        }
        major >= 1
    }

    pub fn start(self) -> Result<Box<dyn World>> {
        let objects =
            ["comm_world", "errors_return", "op_sum", "byte", "uint16_t", "float", "double"];
        let objects = objects.map(|name| {
            // SAFETY: Open MPI's handles are the addresses of these objects.
            unsafe { self.get::<Pointer>(&format!("ompi_mpi_{name}")) }.unwrap_or_default()
        });
        if self.has_standard_abi() {
            let handles = [0x101, 0x143, 0x21, 0x247, 0x249, 0x210, 0x214]
                .map(std::ptr::without_provenance_mut::<c_void>);
            Calls::start(&self, Constants::new(handles, 1, 0, 1024))
        } else if !objects.contains(&std::ptr::null_mut()) {
            Calls::start(&self, Constants::new(objects, 1, 0, 1))
        } else {
            let handles: [c_int; 7] = [
                0x4400_0000,
                0x5400_0001,
                0x5800_0003,
                0x4c00_010d,
                0x4c00_023c,
                0x4c00_040a,
                0x4c00_080b,
            ];
            Calls::start(&self, Constants::new(handles, -1, 1, 1))
        }
    }
}

type Reduction = unsafe extern "C" fn(*const bf16, *mut bf16, *const c_int, Pointer);

/// MPI has no `bf16`, so its sum is ours.
unsafe extern "C" fn add_bf16(
    addends: *const bf16,
    sums: *mut bf16,
    len: *const c_int,
    _: Pointer,
) {
    // SAFETY: MPI passes two buffers of `len` elements, which it may not have aligned.
    unsafe {
        for index in 0..*len as usize {
            sums.add(index).write_unaligned(
                sums.add(index).read_unaligned() + addends.add(index).read_unaligned(),
            );
        }
    }
}

macro_rules! calls {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        struct Functions<H> {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl<H> Functions<H> {
            fn load(library: &Library) -> Result<Self> {
                // SAFETY: the signatures are those of `mpi.h`.
                Ok(Self { $($name: unsafe { library.get(stringify!($name)) }?,)* })
            }
        }
    };
}

calls! {
    MPI_Init_thread(Pointer, Pointer, c_int, *mut c_int);
    MPI_Comm_set_errhandler(H, H);
    MPI_Comm_rank(H, *mut c_int);
    MPI_Comm_size(H, *mut c_int);
    MPI_Comm_split(H, c_int, c_int, *mut H);
    MPI_Ireduce_scatter_block(*const u8, *mut u8, c_int, H, H, H, *mut H);
    MPI_Op_create(Reduction, c_int, *mut H);
    MPI_Iallgather(*const u8, c_int, H, *mut u8, c_int, H, H, *mut H);
    MPI_Iallreduce(isize, *mut u8, c_int, H, H, H, *mut H);
    MPI_Ibcast(*mut u8, c_int, H, c_int, H, *mut H);
    MPI_Test(*mut H, *mut c_int, usize);
    MPI_Error_string(c_int, *mut u8, *mut c_int);
    MPI_Finalize();
}

struct Calls<H> {
    mpi: Functions<H>,
    constants: Constants<H>,
    sum_of_bf16: H,
    place: [c_int; 2],
    /// For each size of group, the communicator within it and the one across the groups.
    groups: HashMap<usize, [H; 2]>,
}

impl<H: Copy + Default + 'static> Calls<H> {
    fn start(library: &Library, constants: Constants<H>) -> Result<Box<dyn World>> {
        let world = constants.world;
        let null = std::ptr::null_mut();
        let mut calls = Self {
            mpi: Functions::load(library)?,
            constants,
            sum_of_bf16: H::default(),
            place: [0; 2],
            groups: HashMap::new(),
        };
        let Self { mpi, constants, sum_of_bf16, place: [rank, ranks], .. } = &mut calls;
        let mut provided = 0;
        // SAFETY: the handles are the library's own, and each pointer is to one value.
        let statuses = unsafe {
            if (mpi.MPI_Init_thread)(null, null, constants.thread_funneled, &mut provided) != 0 {
                return Err(Error::failed("MPI can't start"));
            }
            if provided < constants.thread_funneled {
                return Err(Error::failed(
                    "this MPI was built for programs without threads; use one with MPI_THREAD_FUNNELED",
                ));
            }
            [
                (mpi.MPI_Comm_set_errhandler)(world, constants.errors_return),
                (mpi.MPI_Comm_rank)(world, rank),
                (mpi.MPI_Comm_size)(world, ranks),
                (mpi.MPI_Op_create)(add_bf16, 1, sum_of_bf16),
            ]
        };
        statuses.into_iter().try_for_each(|status| calls.check(status))?;
        Ok(Box::new(calls))
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = [0; 4096];
        let mut len = 0;
        // SAFETY: no ABI's `MPI_MAX_ERROR_STRING` is above the buffer's length.
        unsafe { (self.mpi.MPI_Error_string)(status, text.as_mut_ptr(), &mut len) };
        let text = String::from_utf8_lossy(text.get(..len as usize).unwrap_or_default());
        Err(Error::failed(format!(
            "MPI failed: {}",
            text.split_whitespace().collect::<Vec<_>>().join(" ")
        )))
    }

    fn groups_of(&mut self, group: usize) -> Result<[H; 2]> {
        if !self.groups.contains_key(&group) {
            let (rank, size) = (self.place[0], group as c_int);
            let mut both = [H::default(); 2];
            for (colour, communicator) in [rank / size, rank % size].into_iter().zip(&mut both) {
                // SAFETY: the call writes one handle.
                self.check(unsafe {
                    (self.mpi.MPI_Comm_split)(self.constants.world, colour, rank, communicator)
                })?;
            }
            self.groups.insert(group, both);
        }
        Ok(self.groups[&group])
    }

    /// The type of these values, how many they are, and their sum.
    fn addends(&self, values: &[u8], dtype: DType) -> (H, c_int, H) {
        let Constants { sum, uint16, float, double, .. } = self.constants;
        let (kind, size, operation) = match dtype {
            DType::F64 => (double, 8, sum),
            DType::BF16 => (uint16, 2, self.sum_of_bf16),
            _ => (float, 4, sum),
        };
        (kind, (values.len() / size) as c_int, operation)
    }

    fn sum_over(&self, ranks: H, values: &mut [u8], dtype: DType, pause: Pause) -> Result<()> {
        let (kind, count, operation) = self.addends(values, dtype);
        // SAFETY: `values` holds `count` elements of that kind.
        let start = |request| unsafe {
            (self.mpi.MPI_Iallreduce)(
                self.constants.in_place,
                values.as_mut_ptr(),
                count,
                kind,
                operation,
                ranks,
                request,
            )
        };
        self.complete(start, pause)
    }

    /// `all` has the length of `own` for each of the `ranks`.
    fn gather_over(
        &self,
        (ranks, count): (H, usize),
        own: &[u8],
        all: &mut [u8],
        pause: Pause,
    ) -> Result<()> {
        assert_eq!(all.len(), own.len() * count);
        let (byte, len) = (self.constants.byte, own.len() as c_int);
        // SAFETY: `all` has room for every rank's bytes.
        let start = |request| unsafe {
            (self.mpi.MPI_Iallgather)(
                own.as_ptr(),
                len,
                byte,
                all.as_mut_ptr(),
                len,
                byte,
                ranks,
                request,
            )
        };
        self.complete(start, pause)
    }

    /// Starts an operation, and returns only once MPI has let go of its buffers.
    fn complete(&self, start: impl FnOnce(*mut H) -> c_int, pause: Pause) -> Result<()> {
        let mut request = H::default();
        self.check(start(&mut request))?;
        let is_done = || {
            let mut done = 0;
            // SAFETY: the request is live until it is done.
            let status = unsafe {
                (self.mpi.MPI_Test)(&mut request, &mut done, self.constants.status_ignore)
            };
            self.check(status).map(|()| done != 0)
        };
        await_request(is_done, pause);
        Ok(())
    }
}

impl<H: Copy + Default + 'static> World for Calls<H> {
    fn place(&self) -> [usize; 2] {
        self.place.map(|number| number as usize)
    }

    fn all_gather(&mut self, own: &[u8], pause: Pause) -> Result<Vec<u8>> {
        let ranks = self.place()[1];
        let mut all = vec![0; own.len() * ranks];
        self.gather_over((self.constants.world, ranks), own, &mut all, pause).map(|()| all)
    }

    fn sum(&mut self, values: &mut [u8], dtype: DType, pause: Pause) -> Result<()> {
        self.sum_over(self.constants.world, values, dtype, pause)
    }

    fn gather_shards(
        &mut self,
        group: usize,
        shard: &[u8],
        whole: &mut [u8],
        pause: Pause,
    ) -> Result<()> {
        let [within, _] = self.groups_of(group)?;
        self.gather_over((within, group), shard, whole, pause)
    }

    fn scatter_sum(
        &mut self,
        group: usize,
        (whole, dtype): (&[u8], DType),
        shard: &mut [u8],
        pause: Pause,
    ) -> Result<()> {
        assert_eq!(whole.len(), shard.len() * group);
        let [within, across] = self.groups_of(group)?;
        let (kind, count, operation) = self.addends(shard, dtype);
        // SAFETY: `shard` holds `count` elements of that kind, and `whole` as many for each rank.
        let start = |request| unsafe {
            (self.mpi.MPI_Ireduce_scatter_block)(
                whole.as_ptr(),
                shard.as_mut_ptr(),
                count,
                kind,
                operation,
                within,
                request,
            )
        };
        self.complete(start, &mut *pause)?;
        if group < self.place()[1] { self.sum_over(across, shard, dtype, pause) } else { Ok(()) }
    }

    fn broadcast(&mut self, values: &mut [u8], root: usize, pause: Pause) -> Result<()> {
        let Constants { byte, world, .. } = self.constants;
        let len = values.len() as c_int;
        // SAFETY: `values` holds `len` bytes.
        self.complete(
            |request| unsafe {
                (self.mpi.MPI_Ibcast)(values.as_mut_ptr(), len, byte, root as c_int, world, request)
            },
            pause,
        )
    }

    fn finalize(&mut self) {
        // SAFETY: this is the thread that started MPI, and no request is live.
        unsafe { (self.mpi.MPI_Finalize)() };
    }
}
