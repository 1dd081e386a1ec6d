//! The polar map projections of sea-ice grids. The formulas are those of Snyder, "Map Projections: A
//! Working Manual" (1987).

use std::f64::consts::FRAC_PI_2;

use serde::{Deserialize, Serialize};

/// Each gains a factor of about 150.
const ITERATIONS: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ellipsoid {
    /// At the equator, in metres.
    pub radius: f64,
    pub flattening: f64,
}

pub const HUGHES: Ellipsoid =
    Ellipsoid { radius: 6_378_273.0, flattening: 1.0 / 298.279_411_123_064 };
pub const WGS_84: Ellipsoid = Ellipsoid { radius: 6_378_137.0, flattening: 1.0 / 298.257_223_563 };

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Projection {
    /// Rows are latitudes, and columns longitudes.
    LatitudeLongitude,
    Polar(Polar),
}

/// Angles are in degrees.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Polar {
    pub is_north: bool,
    /// The one that runs along the y axis.
    pub longitude: f64,
    /// Where a stereographic projection's scale is true, without its sign. `None` for Lambert's
    /// equal-area projection.
    pub true_latitude: Option<f64>,
    pub ellipsoid: Ellipsoid,
}

impl Projection {
    pub fn of_epsg(code: u32) -> Option<Self> {
        let polar = |is_north, longitude, true_latitude, ellipsoid| {
            Self::Polar(Polar { is_north, longitude, true_latitude, ellipsoid })
        };
        Some(match code {
            3411 => polar(true, -45.0, Some(70.0), HUGHES),
            3412 => polar(false, 0.0, Some(70.0), HUGHES),
            3413 => polar(true, -45.0, Some(70.0), WGS_84),
            3976 => polar(false, 0.0, Some(70.0), WGS_84),
            6931 | 6932 => polar(code == 6931, 0.0, None, WGS_84),
            4326 => Self::LatitudeLongitude,
            _ => return None,
        })
    }

    /// The usual ellipsoids put a cell in the same place to within 150 m, so they don't count.
    pub fn is_like(self, other: Self) -> bool {
        match (self, other) {
            (Self::Polar(one), Self::Polar(other)) => {
                let is_near = |a: f64, b: f64| (a - b + 0.01).rem_euclid(360.0) < 0.02;
                one.is_north == other.is_north
                    && is_near(one.longitude, other.longitude)
                    && is_near(one.true_latitude.unwrap_or(0.0), other.true_latitude.unwrap_or(0.0))
            }
            _ => self == other,
        }
    }
}

impl std::fmt::Display for Projection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self::Polar(polar) = self else { return f.write_str("latitudes and longitudes") };
        let pole = if polar.is_north { "north" } else { "south" };
        match polar.true_latitude {
            Some(latitude) => write!(f, "{pole} polar stereographic, true at {latitude}°")?,
            None => write!(f, "{pole} polar equal-area")?,
        }
        write!(f, " and along {}°", polar.longitude)
    }
}

impl Polar {
    pub fn sign(&self) -> f64 {
        if self.is_north { 1.0 } else { -1.0 }
    }

    /// Of a place that is given in metres. The longitude is from -180 to 180.
    pub fn latitude_and_longitude(&self, x: f64, y: f64) -> [f64; 2] {
        let Ellipsoid { radius, flattening } = self.ellipsoid;
        let eccentricity = (flattening * (2.0 - flattening)).sqrt();
        let distance = x.hypot(y) / radius;
        let latitude = match self.true_latitude {
            Some(latitude) => stereographic_latitude(distance, latitude.to_radians(), eccentricity),
            None => equal_area_latitude(distance, eccentricity),
        };
        let longitude = self.longitude + x.atan2(-self.sign() * y).to_degrees();
        [self.sign() * latitude.to_degrees(), (longitude + 180.0).rem_euclid(360.0) - 180.0]
    }

    /// How many times larger an area at this place is on the map than on the Earth.
    pub fn area_scale(&self, x: f64, y: f64) -> f64 {
        if self.true_latitude.is_none() {
            return 1.0;
        }
        let Ellipsoid { radius, flattening } = self.ellipsoid;
        // The scale is the same in all directions, so it is that of the circle of latitude.
        // The pole has no such circle, and one beside it serves.
        let on_map = x.hypot(y).max(1e3);
        let (sine, cosine) = self.latitude_and_longitude(on_map, 0.0)[0].to_radians().sin_cos();
        let on_earth =
            radius * cosine / (1.0 - flattening * (2.0 - flattening) * sine * sine).sqrt();
        (on_map / on_earth).powi(2)
    }

    /// The directions of east and of north at a longitude, each as its parts along x and y.
    pub fn east_and_north(&self, longitude: f64) -> [[f64; 2]; 2] {
        let (sine, cosine) = (longitude - self.longitude).to_radians().sin_cos();
        [[cosine, self.sign() * sine], [-self.sign() * sine, cosine]]
    }
}

/// `distance` is from the pole, in equatorial radii.
fn stereographic_latitude(distance: f64, true_latitude: f64, e: f64) -> f64 {
    let correction =
        |latitude: f64| ((1.0 - e * latitude.sin()) / (1.0 + e * latitude.sin())).powf(e / 2.0);
    let sine = true_latitude.sin();
    // This form of tan(π/4 - φ/2) / cos φ holds at the pole too.
    let scale = (1.0 - (e * sine).powi(2)).sqrt() / ((1.0 + sine) * correction(true_latitude));
    (0..ITERATIONS).fold(FRAC_PI_2, |latitude, _| {
        FRAC_PI_2 - 2.0 * (distance * scale * correction(latitude)).atan()
    })
}

fn equal_area_latitude(distance: f64, e: f64) -> f64 {
    // The area between the equator and a latitude, over π, is that latitude's sine times this.
    let factor = |sine: f64| {
        let of_logarithm = if e * sine == 0.0 { 1.0 } else { (e * sine).atanh() / (e * sine) };
        (1.0 - e * e) * (1.0 / (1.0 - (e * sine).powi(2)) + of_logarithm)
    };
    let area = factor(1.0) - distance * distance;
    (0..ITERATIONS).fold(1.0, |sine, _| area / factor(sine)).clamp(-1.0, 1.0).asin()
}
