//! CUDA graphs.

use cudarc::driver::{CudaStream, sys};

use crate::base::error::Result;

/// A stream's recorded work, ready to launch.
pub struct Graph(sys::CUgraphExec);

// SAFETY: the handle is valid on any thread that has the context current, and its owner's lock keeps
// calls on it apart.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `work` queues on `stream`, without running it.
    pub fn capture(stream: &CudaStream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let stream = stream.cu_stream();
        let mut graph = std::ptr::null_mut();
        let mut ready = std::ptr::null_mut();
        // Relaxed, so that other threads, and this one on other streams, go on as usual.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.result()?;
        let queued = work();
        // SAFETY: the stream is being captured. Each call writes one handle, and the first is
        // destroyed once the second has been made from it.
        let made = unsafe {
            sys::cuStreamEndCapture(stream, &mut graph).result().and_then(|()| {
                let made = sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0).result();
                sys::cuGraphDestroy(graph).result().and(made)
            })
        };
        let graph = made.map(|()| Self(ready));
        queued?;
        Ok(graph?)
    }

    pub fn launch(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: both handles are live, and the graph's owner keeps the memory that it uses.
        Ok(unsafe { sys::cuGraphLaunch(self.0, stream.cu_stream()) }.result()?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the driver waits for a launch that is under way.
        let _ = unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}
