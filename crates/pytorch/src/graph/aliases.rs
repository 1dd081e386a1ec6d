//! Turns writes to tensors into new values, as PyTorch's functionalization does.
//!
//! Each tensor is a base or a view of another tensor. A write to a view is carried up to its base. The
//! base's other views are then out of date, and each is taken again when it is next read.

use std::sync::Arc;

use nilas_core::{Result, ensure};

use super::{Action, Argument, Node, Output};
use crate::operations::Body;

const MOST_NODES: usize = 2_000_000;
const MOST_VIEWS_OF_VIEWS: usize = 200;

#[derive(Clone, Copy)]
pub struct TensorId(usize);

struct Tensor {
    value: Argument,
    /// The number of writes to the base that `value` includes.
    version: usize,
    base: TensorId,
    view: Option<ViewOf>,
}

#[derive(Clone)]
struct ViewOf {
    parent: TensorId,
    /// The node that took the view from its first argument, and which of its results the view is.
    node: Arc<Node>,
    result: usize,
    depth: usize,
}

/// The nodes so far, and the value that each of PyTorch's tensors has after them.
#[derive(Default)]
pub struct Aliases {
    pub nodes: Vec<Node>,
    pub slots: usize,
    tensors: Vec<Tensor>,
}

impl Aliases {
    pub fn new_slot(&mut self) -> usize {
        self.slots += 1;
        self.slots - 1
    }

    pub fn push(&mut self, node: Node) -> Result<()> {
        ensure!(self.nodes.len() < MOST_NODES, "it has more than {MOST_NODES} operations");
        self.nodes.push(node);
        Ok(())
    }

    pub fn add_base(&mut self, value: Argument) -> TensorId {
        let id = TensorId(self.tensors.len());
        self.tensors.push(Tensor { value, version: 0, base: id, view: None });
        id
    }

    /// `node` has just taken this view of `parent`.
    pub fn add_view(
        &mut self,
        value: Argument,
        parent: TensorId,
        node: Arc<Node>,
        result: usize,
    ) -> Result<TensorId> {
        let Tensor { version, base, view, .. } = &self.tensors[parent.0];
        let depth = 1 + view.as_ref().map_or(0, |view| view.depth);
        ensure!(
            depth <= MOST_VIEWS_OF_VIEWS,
            "it takes more than {MOST_VIEWS_OF_VIEWS} views in a row"
        );
        let view = Some(ViewOf { parent, node, result, depth });
        self.tensors.push(Tensor { value, version: *version, base: *base, view });
        Ok(TensorId(self.tensors.len() - 1))
    }

    pub fn was_written(&self, base: TensorId) -> bool {
        self.tensors[base.0].version > 0
    }

    pub fn read(&mut self, id: TensorId) -> Result<Argument> {
        let tensor = &self.tensors[id.0];
        let latest = self.tensors[tensor.base.0].version;
        if let Some(view) = tensor.view.clone().filter(|_| tensor.version != latest) {
            let mut node = self.view_node(&view)?;
            let slot = self.new_slot();
            for (result, output) in node.outputs.iter_mut().enumerate() {
                output.slot = (result == view.result).then_some(slot);
            }
            self.push(node)?;
            (self.tensors[id.0].value, self.tensors[id.0].version) = (Argument::Slot(slot), latest);
        }
        Ok(self.tensors[id.0].value.clone())
    }

    pub fn write(&mut self, id: TensorId, value: Argument) -> Result<()> {
        if let Some(view) = self.tensors[id.0].view.clone() {
            let mut node = self.view_node(&view)?;
            if let Action::Call(Body::Views(views)) = node.action {
                node.action = Action::WriteView(views, view.result);
            }
            let slot = self.new_slot();
            node.arguments.push(("written".into(), value.clone()));
            node.outputs = vec![Output { slot: Some(slot), expected: None }];
            self.push(node)?;
            self.write(view.parent, Argument::Slot(slot))?;
            self.tensors[id.0].version = self.tensors[view.parent.0].version;
        } else {
            self.tensors[id.0].version += 1;
        }
        self.tensors[id.0].value = value;
        Ok(())
    }

    /// The node that takes the view, from its parent as that is now.
    fn view_node(&mut self, view: &ViewOf) -> Result<Node> {
        // A node with many results is copied for each, so those count towards the limit too.
        self.slots += view.node.outputs.len() + view.node.arguments.len();
        ensure!(self.slots < 8 * MOST_NODES, "it has more than {MOST_NODES} operations");
        let mut node = Node::clone(&view.node);
        node.arguments[0].1 = self.read(view.parent)?;
        Ok(node)
    }
}
