//! Guesses which sizes are yet to come.

/// The other points of the coarsest grid that has all the `points`, between the outermost two. There
/// are none unless the points lie on one line, and that grid has `most` points or fewer.
pub fn points_between(points: &[Vec<i64>], most: usize) -> Vec<Vec<i64>> {
    let (Some(first), Some(last)) = (points.iter().min(), points.iter().max()) else {
        return Vec::new();
    };
    let Some(axis) = first.iter().zip(last).position(|(a, b)| a != b) else { return Vec::new() };
    let unit =
        points.iter().map(|point| point[axis] - first[axis]).fold(0, greatest_common_divisor);
    let steps = (last[axis] - first[axis]) / unit;
    if steps as usize >= most {
        return Vec::new();
    }
    let at = |step: i64| {
        first.iter().zip(last).map(|(a, b)| a + (b - a) / steps * step).collect::<Vec<_>>()
    };
    let taken: Vec<_> = points.iter().map(|point| (point[axis] - first[axis]) / unit).collect();
    if points.iter().zip(&taken).any(|(point, &step)| *point != at(step)) {
        return Vec::new();
    }
    (0..=steps).filter(|step| !taken.contains(step)).map(at).collect()
}

fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
