//! The kinds of sample that language models need.

use ndarray::arr1;
use nilas_data::{DataLoader, PaddedWith};
use nilas_tests::{Place, Result, Suite};

use crate::support::{device, values};

fn booleans_and_u32s_arrive_and_padding_is_chosen(place: Place) -> Result<()> {
    let samples = vec![
        (PaddedWith(arr1(&[7_i64, 8]), -100), [true, false], 3_u32),
        (PaddedWith(arr1(&[9]), -100), [false, true], 70_000),
    ];
    let mut loader = DataLoader::new(samples).batch_size(2);
    let ((tokens, lengths), flags, counts) =
        loader.iter(0, &device(place)?)?.next().expect("a batch")?;
    assert_eq!(values(tokens.float()), [7.0, 8.0, 9.0, -100.0]);
    assert_eq!(values(lengths.float()), [2.0, 1.0]);
    assert_eq!(values(flags.float()), [1.0, 0.0, 0.0, 1.0]);
    assert_eq!(values(counts.float()), [3.0, 70_000.0]);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.on_each_device(booleans_and_u32s_arrive_and_padding_is_chosen);
}
