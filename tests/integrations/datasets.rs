use std::collections::BTreeSet;
use std::process::Command;

use burn::tensor::Device;
use nilas_datasets::{ImageFolder, Mixup, Parquet, Transform, WebDataset};
use nilas_tests::{Need, Result, Suite, assert_fails, program, python, run, under};
use nilas_trainer::core::{self, BatchSource, Seed, Share};
use nilas_trainer::data::{DataLoader, Dataset, ShardLoader, Shards};

const PICTURE: &str = "
import io, json, os, numpy as np
from PIL import Image, ImageOps
y, x = np.mgrid[:75, :101]
picture = Image.fromarray(np.stack([2 * x, 3 * y, 127 + 100 * np.sin(x / 9) * np.cos(y / 7)], -1).astype('uint8'))
";

fn pictures_as_people_save_them_match_torchvision() -> Result<()> {
    let script = "
from torchvision import transforms as T
os.makedirs('data/cat/more'); os.makedirs('data/dog'); os.makedirs('data/.ipynb_checkpoints')
turned = Image.Exif(); turned[274] = 6
picture.save('data/cat/a.JPG', quality=95)
picture.save('data/cat/b.jpeg', quality=95, progressive=True, subsampling=0)
picture.save('data/cat/more/turned.jpg', quality=95, exif=turned)
picture.convert('L').save('data/dog/grey.jpg', quality=95)
picture.convert('CMYK').save('data/dog/ink.jpg', quality=95)
picture.save('data/dog/misnamed.jpg', 'PNG')
picture.convert('P').save('data/dog/palette.png')
picture.convert('RGBA').save('data/dog/with_alpha.png')
picture.save('data/dog/x.bmp'); picture.save('data/dog/x.gif'); picture.save('data/dog/x.jfif', quality=95)
picture.convert('L').save('data/dog/x.pgm'); picture.save('data/dog/x.ppm'); picture.save('data/dog/x.tif')
picture.save('data/dog/x.tiff', compression='tiff_lzw'); picture.save('data/dog/x.webp', lossless=True)
picture.save('data/dog/y.webp', quality=95); picture.save('data/dog/z.jpg', 'BMP')
open('data/dog/._grey.jpg', 'w').write('macOS'); open('data/dog/Thumbs.db', 'w')
transform = T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize([0.5, 0.4, 0.3], [0.5, 1, 2])])
paths = sorted(os.path.join(root, name) for root, _, names in os.walk('data') for name in names if name[0] not in '.T')
print(json.dumps([(path, transform(ImageOps.exif_transpose(Image.open(path)).convert('RGB')).flatten().tolist()) for path in paths]))";
    let expected: Vec<(String, Vec<f32>)> =
        serde_json::from_str(&python(&format!("{PICTURE}{script}"), &[])?)?;
    let transform = Transform::center_crop(40, 32).normalize([0.5, 0.4, 0.3], [0.5, 1.0, 2.0]);
    let folder = ImageFolder::open("data", transform)?;
    assert_eq!((folder.classes(), folder.len()), (&["cat", "dog"].map(String::from)[..], 18));
    for (index, (path, expected)) in expected.iter().enumerate() {
        let (found, class) = folder.get(index, &mut Seed(0).rng())?;
        assert_eq!(
            (folder.path(index), class),
            (Some(path.into()), i64::from(path.contains("dog")))
        );
        let error = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        // JPEG decoders may differ by a few of 255 levels, and red is doubled.
        assert!(error <= 2.0 * 3.01 / 255.0, "{path} is off by {error}");
    }

    let renumbered =
        ImageFolder::with_classes("data", &["ant", "dog", "cat"].map(String::from), transform)?;
    assert_eq!(renumbered.get(17, &mut Seed(0).rng())?.1, 2);
    assert_fails(ImageFolder::with_classes("data", &["cat".into()], transform), &["\"dog\""]);
    std::fs::create_dir("data/empty")?;
    assert_fails(ImageFolder::open("data", transform), &["data/empty", "no picture"]);
    Ok(())
}

fn crops_are_seeded_and_spread_as_torchvisions() -> Result<()> {
    let script = "
import torch
from torchvision import transforms as T
picture.save('a.png'); picture.resize((300, 1)).save('line.png')
torch.manual_seed(0)
transform = T.Compose([T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.ToTensor()])
red = torch.stack([transform(picture)[0, 0] for _ in range(2000)])
spans = red[:, -1] - red[:, 0]
print([spans.abs().mean().item(), spans.sign().mean().item(), red.mean().item()])";
    let expected: [f32; 3] = serde_json::from_str(&python(&format!("{PICTURE}{script}"), &[])?)?;
    let (file, transform) = (std::fs::read("a.png")?, Transform::random_resized_crop(8).flip(true));
    let crop = |seed| transform.apply(&file, &mut Seed(seed).rng());
    assert!(crop(1)? == crop(1)? && crop(1)? != crop(2)?);
    let mut found = [0.0; 3];
    for seed in 0..2000 {
        let red: Vec<f32> = crop(seed)?.into_iter().take(8).collect();
        let own =
            [(red[7] - red[0]).abs(), (red[7] - red[0]).signum(), red.iter().sum::<f32>() / 8.0];
        found = [0, 1, 2].map(|index| found[index] + own[index] / 2000.0);
    }
    // Each limit is about four standard errors of the difference.
    for ((found, expected), limit) in found.into_iter().zip(expected).zip([0.02, 0.13, 0.015]) {
        assert!((found - expected).abs() < limit, "{found} against {expected}");
    }
    for transform in [transform, Transform::center_crop(8, 8), Transform::resize(8, 8)] {
        assert_eq!(
            transform.apply(&std::fs::read("line.png")?, &mut Seed(0).rng())?.dim(),
            (3, 8, 8)
        );
    }
    Ok(())
}

fn rand_augment_has_torchvisions_operations() -> Result<()> {
    let script = "
import torch
from torchvision import transforms as T
picture.point(lambda level: 20 + level * 3 // 4).save('a.png')
torch.manual_seed(0)
outcomes = {T.RandAugment(1, 17)(Image.open('a.png')).tobytes() for _ in range(600)}
print([np.frombuffer(own, 'uint8').reshape(75, 101, 3).transpose(2, 0, 1).flatten().tolist() for own in outcomes])";
    let expected: Vec<Vec<f32>> =
        serde_json::from_str(&python(&format!("{PICTURE}{script}"), &[])?)?;
    let (file, transform) =
        (std::fs::read("a.png")?, Transform::resize(75, 101).rand_augment(1, 17));
    let mut seen = BTreeSet::new();
    for seed in 0..300 {
        let found = transform.apply(&file, &mut Seed(seed).rng())?;
        let distance = |other: &Vec<f32>| {
            found.iter().zip(other).map(|(a, b)| (255.0 * a - b).abs()).sum::<f32>()
                / other.len() as f32
        };
        let nearest = expected.iter().map(distance).zip(0..).min_by(|a, b| a.0.total_cmp(&b.0));
        let (levels, outcome) = nearest.unwrap();
        assert!(levels < 0.5, "seed {seed} is {levels} levels from torchvision's nearest outcome");
        seen.insert(outcome);
    }
    // Nine of the fourteen operations go in either direction.
    assert_eq!((seen.len(), expected.len()), (23, 23));
    assert_fails(
        transform.rand_augment(2, 31).apply(&file, &mut Seed(0).rng()),
        &["magnitude", "31"],
    );
    Ok(())
}

fn a_mixed_picture_has_as_much_of_each_class_as_its_share_says() -> Result<()> {
    use nilas_trainer::data::{from_fn, ndarray::Array3};

    for (mixup_alpha, cutmix_alpha) in [(1.0, 0.0), (0.0, 1.0), (0.0, 0.0)] {
        let plain = from_fn(600, |index, _| {
            Ok((Array3::from_elem([3, 8, 6], (index % 3) as f32), index as i64 % 3))
        });
        let mut loader =
            DataLoader::new(Mixup::new(mixup_alpha, cutmix_alpha)?.dataset(plain)).batch_size(3);
        let mut mean_share = 0.0;
        for batch in loader.iter(0, &Device::flex())? {
            let (pictures, classes, partners, share) = batch?;
            assert_eq!(Vec::from_iter(partners.to_data().iter::<i64>()), [2, 0, 1]);
            let share: f32 = share.into_scalar();
            let expected = classes.float() * share + partners.float() * (1.0 - share);
            let means = pictures.clone().reshape([3, 144]).mean_dim(1).flatten(0, 1);
            assert!((means - expected).abs().max().into_scalar::<f32>() < 1e-5);
            assert!(
                mixup_alpha > 0.0
                    || pictures.into_data().iter::<f32>().all(|value| value.fract() == 0.0)
            );
            mean_share += share / 200.0;
        }
        // A box is rounded down, and cut off at the border.
        let expected = if mixup_alpha > 0.0 {
            0.44..0.56
        } else if cutmix_alpha > 0.0 {
            0.7..0.85
        } else {
            0.999..1.001
        };
        assert!(expected.contains(&mean_share), "{mean_share}");
    }
    assert_fails(Mixup::new(-1.0, 0.0), &["alpha"]);
    Ok(())
}

fn a_damaged_or_huge_picture_is_an_error_that_names_it() -> Result<()> {
    let script = "
picture.save('a.jpg'); picture.save('b.jpg', progressive=True); picture.save('a.png'); picture.save('a.webp')
picture.save('a.bmp'); picture.save('a.tif'); picture.save('a.gif'); picture.save('a.ppm'); picture.save('a.ico')
Image.new('1', (12000, 12000)).save('huge.png')
data = bytearray(open('a.jpg', 'rb').read())
size = data.index(b'\\xff\\xc0') + 5
data[size:size + 4] = b'\\xf0\\x00\\xf0\\x00'
open('huge.jpg', 'wb').write(data)";
    python(&format!("{PICTURE}{script}"), &[])?;
    std::fs::create_dir_all("data/cat")?;
    let read = |bytes: &[u8]| {
        std::fs::write("data/cat/bad.jpg", bytes)?;
        ImageFolder::open("data", Transform::resize(8, 8))?.get(0, &mut Seed(0).rng())
    };
    for name in ["a.jpg", "b.jpg", "a.png", "a.webp", "a.bmp", "a.tif", "a.gif", "a.ppm"] {
        let whole = std::fs::read(name)?;
        for percent in [0, 1, 30, 60, 90] {
            println!("{percent}% of {name}");
            assert_fails(read(&whole[..whole.len() * percent / 100]), &["data/cat/bad.jpg"]);
        }
    }
    assert_fails(read(&std::fs::read("a.ico")?), &["bad.jpg", "Ico", "WebP"]);
    assert_fails(read(&std::fs::read("huge.png")?), &["bad.jpg", "12000 × 12000"]);
    assert_fails(read(&std::fs::read("huge.jpg")?), &["bad.jpg", "61440 × 61440"]);
    assert_fails(ImageFolder::open("data", Transform::center_crop(4, 8)), &["shorter side"]);
    Ok(())
}

/// The texts of all records, in five parts, sorted.
fn texts<F: Shards>(
    shards: F,
    text: fn(F::Record) -> core::Result<String>,
) -> core::Result<Vec<String>> {
    let mut loader =
        ShardLoader::new(shards, move |record, _| text(record)).batch_size(4).parts(5).shuffle(20);
    let mut all = loader.iter(0, &Device::flex())?.collect::<core::Result<Vec<_>>>()?.concat();
    all.sort();
    Ok(all)
}

fn expected_texts() -> Vec<String> {
    (0..50).map(|index| format!("{index:02} één {index}")).collect()
}

fn tars_of_webdataset_and_of_tar_are_read_whole() -> Result<()> {
    let script = "
import os, subprocess, webdataset
os.makedirs('shards'); os.makedirs('files/' + 'long' * 40)
with webdataset.ShardWriter('shards/%d.tar', maxcount=17, verbose=0) as writer:
    for index in range(40):
        writer.write({'__key__': f'v1.0/{index}', 'seg.txt': f'{index:02} één', 'cls': index, 'bin': bytes(100 * index)})
for index in range(40, 50):
    for name, text in [(f'{index}.SEG.txt', f'{index} één'), (f'{index}.cls', f'{index}\\n'), (f'._{index}.cls', '')]:
        open('files/' + 'long' * 40 + '/' + name, 'w', encoding='utf-8').write(text)
subprocess.run(['tar', '--sort=name', '-cf', 'shards/gnu.tar', 'files'], check=True)";
    python(script, &[])?;
    let read = |path: &str| {
        texts(WebDataset::open([path])?, |sample| {
            Ok(format!("{} {}", sample.text("seg.txt")?, sample.integer("cls")?))
        })
    };
    assert_eq!(read("shards")?, expected_texts());

    let whole = std::fs::read("shards/1.tar")?;
    let (mut flipped, mut wiped) = (whole.clone(), whole.clone());
    flipped[3] ^= 1;
    wiped[..1024].fill(0);
    let cuts = (0..40).map(|blocks| &whole[..512 * blocks]);
    for bytes in cuts.chain([&whole[..700], &flipped, &wiped, &[&whole[..], &whole].concat()]) {
        std::fs::write("bad.tar", bytes)?;
        assert_fails(read("bad.tar"), &["bad.tar"]);
    }
    std::fs::write("a.tar.gz", &whole)?;
    assert_fails(read("a.tar.gz"), &["a.tar.gz", "compressed"]);
    std::fs::write("shards/more.tgz", &whole)?;
    assert_fails(read("shards"), &["more.tgz", "compressed"]);
    let outcome =
        texts(WebDataset::open(["shards/0.tar"])?, |sample| Ok(sample.text("json")?.into()));
    assert_fails(outcome, &["shards/0.tar, byte", "has no json", "cls"]);
    Ok(())
}

fn parquet_of_pyarrow_is_read_whole() -> Result<()> {
    let script = "
import os, pyarrow as pa, pyarrow.parquet as pq
os.mkdir('shards')
for part, codec in enumerate(['snappy', 'zstd', 'gzip', 'lz4', 'none']):
    rows = [{'text': f'{i:02}', 'image': {'bytes': 'één'.encode()}, 'tokens': [1, i], 'half': i / 2, 'gap': None if i else 1} for i in range(10 * part, 10 * part + 10)]
    pq.write_table(pa.Table.from_pylist(rows), f'shards/{part}.parquet', row_group_size=3, compression=codec)
pq.write_table(pa.Table.from_pylist(rows).slice(0, 0), 'shards/empty.parquet')";
    python(script, &[])?;
    let found = texts(Parquet::open(["shards"])?, |row| {
        let last = row.integers("tokens")?[1];
        assert_eq!((row.float("half")?, row.is_null("gap")?), (last as f64 / 2.0, last > 0));
        Ok(format!(
            "{} {} {last}",
            row.text("text")?,
            String::from_utf8_lossy(row.bytes("image.bytes")?)
        ))
    });
    assert_eq!(found?, expected_texts());
    let first = || Parquet::open(["shards/0.parquet"]);
    let in_five_parts = texts(first()?, |row| Ok(row.text("text")?.into()))?;
    assert_eq!(in_five_parts, Vec::from_iter((0..10).map(|index| format!("{index:02}"))));
    assert_fails(
        texts(first()?, |row| Ok(row.text("txt")?.into())),
        &["0.parquet, row", "\"txt\"", "\"text\""],
    );
    assert_fails(texts(first()?, |row| Ok(row.integer("gap")?.to_string())), &["\"gap\" has null"]);

    let whole = std::fs::read("shards/0.parquet")?;
    let mut wiped = whole.clone();
    wiped[4..200].fill(0xff);
    for bytes in [&whole[..whole.len() / 2], &wiped, b""] {
        std::fs::write("bad.parquet", bytes)?;
        let outcome =
            Parquet::open(["bad.parquet"]).and_then(|bad| texts(bad, |_| Ok(String::new())));
        assert_fails(outcome, &["bad.parquet"]);
    }
    Ok(())
}

fn a_pictures_format_is_told_by_its_bytes() -> Result<()> {
    std::fs::create_dir_all("data/cat")?;
    std::fs::write("data/cat/a.jpg", include_bytes!("pictures/bmp_named.jpg"))?;
    std::fs::write("data/cat/b.webp", include_bytes!("pictures/picture.webp"))?;
    let folder = ImageFolder::open("data", Transform::resize(1, 1))?;
    for index in 0..2 {
        let (pixel, _) = folder.get(index, &mut Seed(0).rng())?;
        let levels: Vec<_> = pixel.iter().map(|value| (255.0 * value).round()).collect();
        assert_eq!(levels, [200.0, 100.0, 50.0]);
    }
    Ok(())
}

fn a_picture_that_is_replaced_changes_a_folders_contents() -> Result<()> {
    let contents = |root: &str, last: &[u8]| -> Result<Option<u64>> {
        std::fs::create_dir_all(format!("{root}/cat"))?;
        for index in 0..50 {
            let pixel = if index == 49 { last } else { b"abc" };
            std::fs::write(format!("{root}/cat/{index}.ppm"), [b"P6 1 1 255 ", pixel].concat())?;
        }
        Ok(DataLoader::new(ImageFolder::open(root, Transform::resize(1, 1))?).contents()?)
    };
    let original = contents("data", b"abc")?;
    assert!(original.is_some() && contents("copy", b"abc")? == original);
    assert_ne!(contents("data", b"abd")?, original);
    Ok(())
}

fn twenty_thousand_classes_are_numbered_by_name() -> Result<()> {
    let classes: Vec<_> = (0..20_000).map(|class| format!("{class:05}")).collect();
    for class in classes.iter().step_by(100) {
        std::fs::create_dir_all(format!("data/{class}"))?;
        std::fs::write(format!("data/{class}/a.ppm"), b"P6 1 1 255 abc")?;
    }
    let folder = ImageFolder::with_classes("data", &classes, Transform::resize(1, 1))?;
    for index in 0..200 {
        assert_eq!(folder.get(index, &mut Seed(0).rng())?.1, 100 * index as i64);
    }
    Ok(())
}

/// Writes 16,000 numbered records, as one tar and as one row group of small pages.
const ONE_LARGE_FILE: &str = "
import io, tarfile, pyarrow as pa, pyarrow.parquet as pq
numbers = range(16000)
table = pa.table({'id': numbers, 'list': [[i] * (i % 4) for i in numbers], 'gap': [i if i % 3 else None for i in numbers]})
for version in ['1.0', '2.0']:
    pq.write_table(table, f'{version}.parquet', data_page_size=512, write_batch_size=64, use_dictionary=False, data_page_version=version)
with tarfile.open('one.tar', 'w') as tar:
    for i in numbers:
        member = tarfile.TarInfo(f'{i}.cls'); member.size = 5
        tar.addfile(member, io.BytesIO(b'%05d' % i))";

fn parquet_numbers(path: &str) -> Result<ShardLoader<Parquet, i64>> {
    Ok(ShardLoader::new(Parquet::open([path])?, |row, _| {
        let id = row.integer("id")?;
        assert_eq!(row.integers("list")?, vec![id; id as usize % 4]);
        assert_eq!(row.is_null("gap")?, id % 3 == 0);
        Ok(id)
    }))
}

fn tar_numbers() -> Result<ShardLoader<WebDataset, i64>> {
    Ok(ShardLoader::new(WebDataset::open(["one.tar"])?, |sample, _| sample.integer("cls")))
}

fn numbers<F: Shards>(loader: &mut ShardLoader<F, i64>, share: &Share) -> Result<Vec<Vec<i64>>> {
    let batches = loader.batches(share)?;
    batches.map(|batch| Ok(batch?.data.expect("data").into_data().iter().collect())).collect()
}

fn one_sorted_tar_or_row_group_gives_mixed_batches_on_any_ranks() -> Result<()> {
    fn check<F: Shards>(loader: ShardLoader<F, i64>) -> Result<()> {
        let mut loader = loader.batch_size(32).shuffle(2000);
        let share = Share::new(Seed(0), 0, &Device::flex());
        let whole = numbers(&mut loader, &share)?;
        let classes =
            |batch: &Vec<i64>| BTreeSet::from_iter(batch.iter().map(|id| id / 2000)).len();
        let mean = whole.iter().map(classes).sum::<usize>() as f64 / whole.len() as f64;
        assert!(mean > 7.4, "a batch has {mean} of 8 classes");
        let mut all = whole.concat();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..16_000));
        let resumed = numbers(&mut loader, &share.of_rank(301, 3))?;
        assert!(resumed.iter().eq(whole.iter().skip(301).step_by(3)));
        Ok(())
    }
    python(ONE_LARGE_FILE, &[])?;
    check(parquet_numbers("1.0.parquet")?)?;
    check(parquet_numbers("2.0.parquet")?)?;
    check(tar_numbers()?)
}

/// Reads an epoch with ten times the parts, and with the most, and compares the bytes that it takes.
fn read_with_many_parts() -> Result<()> {
    fn bytes_read() -> Result<f64> {
        let report = std::fs::read_to_string("/proc/self/io")?;
        Ok(report.split_whitespace().nth(1).expect("rchar").parse()?)
    }
    fn check<F: Shards>(open: impl Fn() -> Result<ShardLoader<F, i64>>) -> Result<()> {
        let mut bytes = Vec::new();
        for parts in [8, 80, 1024] {
            let mut loader = open()?.batch_size(8).shuffle(4000).parts(parts);
            assert_eq!(loader.batch_count(), Some(2000));
            let before = bytes_read()?;
            let batches = numbers(&mut loader, &Share::new(Seed(0), 0, &Device::flex()))?;
            assert_eq!(BTreeSet::from_iter(batches.concat()).len(), 16_000);
            bytes.push(bytes_read()? - before);
        }
        assert!(bytes[1] < 3.0 * bytes[0], "8, 80 and 1,024 parts read {bytes:?} bytes");
        Ok(())
    }
    check(tar_numbers)?;
    check(|| parquet_numbers("2.0.parquet"))
}

fn many_parts_of_one_file_need_few_descriptors_and_little_more_reading() -> Result<()> {
    python(ONE_LARGE_FILE, &[])?;
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 64 && exec \"$0\""]);
    run(&mut under(limited, &program(read_with_many_parts)))?.succeeded();
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test(a_pictures_format_is_told_by_its_bytes);
    suite.test(a_picture_that_is_replaced_changes_a_folders_contents);
    suite.test(twenty_thousand_classes_are_numbered_by_name);
    suite.test_with(&[Need::Python], one_sorted_tar_or_row_group_gives_mixed_batches_on_any_ranks);
    suite.program(read_with_many_parts);
    suite.test_with(
        &[Need::Python],
        many_parts_of_one_file_need_few_descriptors_and_little_more_reading,
    );
    suite.test_with(&[Need::Python], pictures_as_people_save_them_match_torchvision);
    suite.test_with(&[Need::Python], rand_augment_has_torchvisions_operations);
    suite.test(a_mixed_picture_has_as_much_of_each_class_as_its_share_says);
    suite.test_with(&[Need::Python], crops_are_seeded_and_spread_as_torchvisions);
    suite.test_with(&[Need::Python], a_damaged_or_huge_picture_is_an_error_that_names_it);
    suite.test_with(&[Need::Python], tars_of_webdataset_and_of_tar_are_read_whole);
    suite.test_with(&[Need::Python], parquet_of_pyarrow_is_read_whole);
}
