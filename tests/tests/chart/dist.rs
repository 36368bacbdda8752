//! The files that `cargo xtask dist` writes.

use std::fs;
use std::path::{Path, PathBuf};

use lab::{Value, assert_says, finish, scratch, tools, tools::dist};

use crate::support::{IMAGE, VERSION, consul, read, stripped, template, tool};

fn unpack(archive: &Path) -> PathBuf {
    let directory = scratch::directory("unpacked");
    finish(tool("tar").arg("-xf").arg(archive).current_dir(&directory)).ok();
    directory
}

/// The archives, as the checksum file lists them.
fn archives() -> Vec<PathBuf> {
    let sums = read(dist("SHA256SUMS"));
    sums.lines()
        .map(|line| dist(line.split_once("  ").unwrap().1))
        .collect()
}

#[test]
fn the_checksums_cover_every_file() {
    finish(
        tool("sha256sum")
            .args(["--check", "SHA256SUMS"])
            .current_dir(dist("")),
    )
    .ok();
    assert_eq!(
        archives().len(),
        fs::read_dir(dist("")).unwrap().count() - 1
    );
}

#[test]
fn no_archive_records_who_built_it_or_when() {
    for archive in archives() {
        let listing = finish(tool("tar").args(["--utc", "-tvf"]).arg(archive)).ok();
        assert!(!listing.is_empty());
        for line in listing.lines() {
            assert!(
                line.contains(" 0/0 ") && line.contains(" 2001-09-09 01:46 "),
                "{line}"
            );
        }
    }
}

#[test]
fn the_image_holds_only_the_binary_and_that_runs_there() {
    let image = unpack(&dist(&format!("consul-redirect-{VERSION}-image.tar")));
    let json = |path: PathBuf| serde_json::from_str::<Value>(&read(path)).unwrap();
    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap();
        let path = image.join("blobs").join(digest.replace(':', "/"));
        assert_eq!(descriptor["size"], path.metadata().unwrap().len());
        let sum = finish(tool("sha256sum").arg(&path)).ok();
        assert_eq!(format!("sha256:{}", &sum[..64]), digest);
        path
    };
    let manifest = json(blob(&json(image.join("index.json"))["manifests"][0]));
    let config = json(blob(&manifest["config"]));
    let entrypoint = config["config"]["Entrypoint"][0].as_str().unwrap();
    assert_eq!(manifest["layers"].as_array().unwrap().len(), 1);
    let layer = blob(&manifest["layers"][0]);
    assert_eq!(
        finish(tool("tar").arg("-tf").arg(&layer)).ok().trim(),
        &entrypoint[1..]
    );

    let root = unpack(&layer);
    assert!(fs::read(root.join(&entrypoint[1..])).unwrap() == fs::read(tools::product()).unwrap());
    assert_says(
        &finish(tool("chroot").arg(root).args([entrypoint, "--version"])).ok(),
        &[VERSION],
    );
}

#[test]
fn the_tarball_is_a_post_renderer_as_it_unpacks() {
    let mut archives = archives().into_iter();
    let tarball = archives
        .find(|path| path.to_string_lossy().ends_with(".tar.gz"))
        .unwrap();
    let top = fs::read_dir(unpack(&tarball))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let manifests = consul("https=true");
    let input = fs::File::open(scratch::file("manifests", &manifests)).unwrap();
    assert_eq!(
        finish(tool(top.join("strip-host-ports")).stdin(input)).ok(),
        stripped(&manifests)
    );
}

#[test]
fn the_packaged_chart_renders_as_its_source_with_the_binarys_version() {
    let chart = dist(&format!("consul-redirect-{VERSION}.tgz"));
    let flags = [
        "template",
        "consul-redirect",
        "--namespace=consul-redirect",
        IMAGE,
    ];
    let rendered = finish(tool("helm").args(flags).arg(&chart)).ok();
    assert_eq!(rendered, template("", &[]).ok());
    assert_says(&rendered, &[&format!("REGISTRY/consul-redirect:{VERSION}")]);
    let metadata = finish(tool("helm").args(["show", "chart"]).arg(chart)).ok();
    assert_says(&metadata, &[&format!("\nversion: {VERSION}\n")]);
}
