use std::str::FromStr;

use crate::{Error, Result};

/// How steps run on a CUDA GPU. On a CPU, and in `64-true`, they always run as Burn runs them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compile {
    /// `off`: as Burn runs them.
    Off,
    /// `auto`: a step's code runs each time, and its operations are compiled together.
    #[default]
    Auto,
    /// `replay`: as `auto`, but after a few steps the code of `training_step` is skipped. It must
    /// depend only on the batch, the task and the device's random numbers; see `docs/compile.md`.
    Replay,
}

impl Compile {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Auto => "auto",
            Self::Replay => "replay",
        }
    }
}

impl FromStr for Compile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found =
            [Self::Off, Self::Auto, Self::Replay].into_iter().find(|mode| mode.name() == name);
        found.ok_or_else(|| {
            Error::invalid(format!(
                "there is no way to compile called {name:?}; choose auto, replay or off"
            ))
        })
    }
}

crate::deserialize_by_parsing!(Compile);
