//! The parts of the grid that are scored apart.

use std::collections::BTreeSet;
use std::path::Path;

use ndarray::Array2;
use nilas_models::Series;
use nilas_trainer::core::{Result, ensure};

const MAX_REGIONS: usize = 64;

/// A name, the least and the most degrees from the equator, and the longitudes east that it starts and
/// ends at. A cell is in the first that holds it.
type Sector = (&'static str, [f64; 2], [f64; 2]);

const NORTH: [Sector; 7] = [
    ("Central Arctic", [81.0, 90.0], [0.0, 360.0]),
    ("Greenland Sea and North Atlantic", [0.0, 81.0], [315.0, 15.0]),
    ("Barents, Kara and Baltic Seas", [0.0, 81.0], [15.0, 105.0]),
    ("Bering Sea and Sea of Okhotsk", [0.0, 66.0], [105.0, 240.0]),
    ("Laptev and East Siberian Seas", [66.0, 81.0], [105.0, 180.0]),
    ("Chukchi and Beaufort Seas", [66.0, 81.0], [180.0, 240.0]),
    ("Canadian waters and Baffin Bay", [0.0, 81.0], [240.0, 315.0]),
];
const SOUTH: [Sector; 5] = [
    ("Weddell Sea", [0.0, 90.0], [300.0, 20.0]),
    ("Indian Ocean", [0.0, 90.0], [20.0, 90.0]),
    ("Western Pacific", [0.0, 90.0], [90.0, 160.0]),
    ("Ross Sea", [0.0, 90.0], [160.0, 230.0]),
    ("Bellingshausen and Amundsen Seas", [0.0, 90.0], [230.0, 300.0]),
];

pub struct Regions {
    pub names: Vec<String>,
    /// Each cell's place among the names, or one past them for a cell in no region.
    pub cells: Array2<usize>,
    pub note: String,
}

fn sector([latitude, longitude]: [f64; 2]) -> Option<usize> {
    let holds = |(_, [low, high], [west, east]): &Sector| {
        let width = if east > west { east - west } else { east + 360.0 - west };
        (*low..=*high).contains(&latitude.abs()) && (longitude - west).rem_euclid(360.0) < width
    };
    match latitude >= 0.0 {
        true => NORTH.iter().position(holds),
        false => SOUTH.iter().position(holds).map(|place| NORTH.len() + place),
    }
}

impl Regions {
    pub fn new(series: &Series, file: Option<&Path>) -> Result<Self> {
        if let Some(path) = file {
            let numbers =
                series.regions(path)?.mapv(|number| (number > 0).then_some(number.into()));
            let name = path.file_name().unwrap_or_default().display();
            return Self::of(
                &numbers,
                |number| format!("Region {number}"),
                format!("The regions are those of {name}."),
            );
        }
        let (sectors, note) = match series.places() {
            Some(places) => (
                places.mapv(sector),
                "The regions are sectors of latitude and longitude, named for their seas; --regions takes a mask of your own.",
            ),
            None => (
                Array2::default(series.size()),
                "The data has no coordinates, so it has no regions; give --grid or --regions.",
            ),
        };
        let names: Vec<_> = NORTH.iter().chain(&SOUTH).map(|(name, ..)| *name).collect();
        Self::of(&sectors, |place| names[place].to_owned(), note.into())
    }

    fn of(
        numbers: &Array2<Option<usize>>,
        name: impl Fn(usize) -> String,
        note: String,
    ) -> Result<Self> {
        let used = Vec::from_iter(BTreeSet::from_iter(numbers.iter().flatten().copied()));
        ensure!(
            used.len() <= MAX_REGIONS,
            "there are {} regions, above the limit of {MAX_REGIONS}",
            used.len()
        );
        let place = |number: Option<usize>| used.binary_search(&number?).ok();
        let cells = numbers.mapv(|number| place(number).unwrap_or(used.len()));
        Ok(Self { names: used.iter().copied().map(name).collect(), cells, note })
    }
}
