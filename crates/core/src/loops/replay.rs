//! The forward and backward pass of a micro-batch under `compile = "replay"`.

use burn::tensor::Tensor;
use nilas_kernels::compile::{Input, Learning, Replayed, Unfinished, fingerprint};

use super::fault::Fault;
use super::run::{Notes, Run};
use crate::api::batch_tensors::BatchTensors;
use crate::api::weights::{FloatParams, Replacements, Switches};
use crate::base::notice::warn;
use crate::hooks::task::Hook;
use crate::report::metrics::Scope;
use crate::{AnyTensor, Context, Error, Result, Task};

/// A micro-batch's loss, and the gradient of each of the optimizer's parameters.
type Outcome = (Tensor<1>, Vec<Option<AnyTensor>>);

/// Replays the step, or runs its code and learns from the trace. If it `sends`, the sum over the
/// ranks starts meanwhile.
pub(super) fn forward_and_backward<T: Task>(
    run: &mut Run<T>,
    data: T::Batch,
    batch: BatchTensors,
    sends: bool,
) -> std::result::Result<(), Fault> {
    let switches = Switches::of(run.task);
    if run.replay.switches != switches {
        // Freezing a layer, or turning its dropout off, makes it another step.
        run.replay = super::run::Replay { switches, ..Default::default() };
    }
    let context = &mut run.context;
    let device = context.device().clone();
    let scale = context.stepper.changing_scale(&device, &mut context.position.progress)?;
    let (ids, mut inputs) = {
        let FloatParams { ids, tensors } = weights(run);
        (ids, Vec::from_iter(tensors.iter().map(Input::from)))
    };
    inputs.extend(batch.tensors.into_iter().chain(scale.as_ref().map(Input::from)));

    if let Some(access) = run.replay.access.take() {
        run.replay.replayer.note_access(access, fingerprint(run.task));
    }
    let layout = run.context.stepper.layout_to_join();
    let replayed = run.replay.replayer.replay(&inputs, layout).map_err(Error::from)?;
    let loss = if let Some(Replayed { mut results, joined, step, notes }) = replayed {
        let mut logged = results.split_off(ids.len());
        let gradients = logged.split_off(notes.logged.len() + 1);
        let loss = logged
            .pop()
            .flatten()
            .expect("a recording has the loss")
            .into_tensor::<1>()
            .map_err(Error::from)?;
        let context = &mut run.context;
        context.metrics.scope = Scope::TrainBatch;
        notes.batch_weight.into_iter().for_each(|weight| context.set_batch_weight(weight));
        add_gradients(context, loss.clone(), (gradients, joined, step), sends)?;

        let changed: Vec<_> =
            ids.into_iter().zip(results).filter_map(|(id, new)| Some((id, new?))).collect();
        if !changed.is_empty() {
            Replacements::floats(changed).apply(run.task);
        }
        for (entry, tensor) in notes.logged.iter().zip(logged) {
            context.metrics.log_again(entry, tensor.map(AnyTensor::flatten));
        }
        run.replay.traces_in_a_row = 0;
        loss
    } else {
        count_trace(run);
        let (loss, gradients) = trace(run, data, (&inputs, batch.has_host_data), scale)?;
        let gradients = (gradients, None, Unfinished::default());
        add_gradients(&mut run.context, loss.clone(), gradients, sends)?;
        loss
    };
    // A replay has made the backward pass by the time of this hook, so a trace has too.
    run.context.position.loss = Some(loss);
    run.hook(Hook::BeforeBackward)?;
    Ok(())
}

/// Tells the user when replay has been of no use for a long time.
fn count_trace<T: Task>(run: &mut Run<T>) {
    const MANY_TRACES: u32 = 500;
    run.replay.traces_in_a_row = run.replay.traces_in_a_row.saturating_add(1);
    if run.replay.traces_in_a_row == MANY_TRACES && run.course.warned.insert("traces".into()) {
        warn(format!(
            "training_step hasn't been replayed for {MANY_TRACES} batches: their shapes keep changing, \
             or a hook may change the task in each step. A callback that doesn't can say so in \
             Callback::changes_task"
        ));
    }
}

fn weights<T: Task>(run: &Run<T>) -> FloatParams {
    run.context.stepper.bring_buffers_up_to_date(run.task);
    FloatParams::of(run.task, run.replay.switches.floats())
}

fn add_gradients(
    context: &mut Context,
    loss: Tensor<1>,
    gradients: (Vec<Option<AnyTensor>>, Option<Tensor<1>>, Unfinished),
    sends: bool,
) -> std::result::Result<(), Fault> {
    let loss = (loss, context.metrics.weight);
    context
        .stepper
        .add_gradients(gradients, loss, sends, &mut context.position.progress)
        .map_err(Fault::Fatal)
}

/// Its results are the buffers that the step has changed, what it has logged, the loss and the gradients.
fn trace<T: Task>(
    run: &mut Run<T>,
    data: T::Batch,
    (inputs, has_host_data): (&[Input], bool),
    scale: Option<Tensor<1>>,
) -> Result<Outcome> {
    let fields = fingerprint(run.task);
    let scope = run.replay.replayer.begin(run.context.device())?;
    let first_entry = run.context.metrics.open_entries();
    let samples = run.context.metrics.weight;
    let step = |task: &mut T, context: &mut Context| {
        context.outbox.depends_on_position.set(false);
        Ok((task.training_step(data, context)?, context.outbox.depends_on_position.get()))
    };
    let (loss, depends_on_position) = run.call_step(("training_step", Scope::TrainBatch), step)?;
    let loss = run.context.stepper.check_loss(loss)?;
    let (logged, logged_tensors) = run.context.metrics.entries_from(first_entry);
    let batch_weight = Some(run.context.metrics.weight).filter(|&weight| weight != samples);
    let plain_loss = loss.clone().without_autodiff();
    let gradients = run
        .context
        .stepper
        .gradients(run.task, scale.into_iter().fold(loss, |loss, scale| loss * scale))?;

    let changed = (weights(run).tensors.into_iter())
        .zip(inputs)
        .map(|(now, before)| (!before.is(&(&now).into())).then_some(now));
    let own = logged_tensors
        .into_iter()
        .chain([Some(plain_loss.clone())])
        .map(|tensor| tensor.map(AnyTensor::from));
    let results: Vec<_> = changed.chain(own).chain(gradients.iter().cloned()).collect();
    let notes = if depends_on_position {
        Err("it reads the context's seed, counters or metrics, or makes a request of it".into())
    } else if has_host_data {
        Err("its batch holds more than tensors".into())
    } else if fingerprint(run.task) != fields {
        // A counter or a generator would stand still, so no later trace could show its effect.
        Err("it changes a field of the task, which a replay wouldn't do".into())
    } else {
        Ok(Notes { logged, batch_weight })
    };
    if let Learning::Obstacle(reason) = run.replay.replayer.learn(scope, inputs, &results, notes)? {
        warn(format!("training_step is compiled but not replayed: {reason}"));
    }
    Ok((plain_loss, gradients))
}
