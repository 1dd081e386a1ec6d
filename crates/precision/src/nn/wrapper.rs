//! A module that is another module to every visitor and record.

/// A visitor meets an empty module of the first kind before a wrapped layer, and one of the second
/// after it. So paths don't change.
pub(crate) const ADAPTED: (&str, &str) = ("Nilas:adapted", "Nilas:end");

macro_rules! transparent {
    ($wrapper:ident, marks: $marks:expr) => {
        impl<M> From<M> for $wrapper<M> {
            fn from(layer: M) -> Self {
                Self(layer)
            }
        }

        impl<M> std::ops::Deref for $wrapper<M> {
            type Target = M;

            fn deref(&self) -> &M {
                &self.0
            }
        }

        impl<M> $wrapper<M> {
            /// The stock layer.
            pub fn into_inner(self) -> M {
                self.0
            }
        }

        impl<M: burn::module::Module> burn::module::Module for $wrapper<M> {
            fn collect_devices(
                &self,
                devices: Vec<burn::tensor::Device>,
            ) -> Vec<burn::tensor::Device> {
                self.0.collect_devices(devices)
            }

            fn fork(self, device: &burn::tensor::Device) -> Self {
                Self(self.0.fork(device))
            }

            fn to_device(self, device: &burn::tensor::Device) -> Self {
                Self(self.0.to_device(device))
            }

            fn train(self) -> Self {
                Self(self.0.train())
            }

            fn valid(&self) -> Self {
                Self(self.0.valid())
            }

            fn materialize(self) -> Self {
                Self(self.0.materialize())
            }

            fn visit<V: burn::module::ModuleVisitor>(&self, visitor: &mut V) {
                let mark = |visitor: &mut V, kind| {
                    if $marks {
                        visitor.enter_module("", kind);
                        visitor.exit_module("", kind);
                    }
                };
                mark(visitor, super::ADAPTED.0);
                self.0.visit(visitor);
                mark(visitor, super::ADAPTED.1);
            }

            fn map<V: burn::module::ModuleMapper>(self, mapper: &mut V) -> Self {
                Self(self.0.map(mapper))
            }
        }

        impl<M: burn::module::ModuleDisplayDefault> burn::module::ModuleDisplayDefault
            for $wrapper<M>
        {
            fn content(&self, content: burn::module::Content) -> Option<burn::module::Content> {
                self.0.content(content)
            }
        }

        impl<M: burn::module::ModuleDisplay> burn::module::ModuleDisplay for $wrapper<M> {}
    };
}
pub(super) use transparent;
