//! Helm, kubectl and the release's files.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use lab::{Finished, Host, Lab, Value, finish, scratch, tools};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const CONSUL_VERSIONS: [&str; 3] = ["v0.34", "v0.49", "v2.0"];
pub const IMAGE: &str = "--set=image.repository=REGISTRY/consul-redirect";

pub fn deploy(path: &str) -> PathBuf {
    tools::workspace().join("deploy").join(path)
}

/// A command that sees none of the user's clusters, plugins or settings.
pub fn tool(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(tools::find(program));
    command
        .env_clear()
        .env("PATH", tools::path())
        .env("HOME", scratch::directory("home"));
    command
}

/// A command that talks to the lab's API server as its administrator.
pub fn tool_in(lab: &Lab, program: &str) -> Command {
    let mut command = Host::command(lab.hub(), program);
    command.env("HOME", scratch::directory("home"));
    command.env("KUBECONFIG", lab.api().admin().kubeconfig());
    command
}

/// `helm template` of our chart, with a values file of this text.
pub fn template(values: &str, flags: &[&str]) -> Finished {
    let mut helm = tool("helm");
    helm.args([
        "template",
        "consul-redirect",
        "--namespace=consul-redirect",
        IMAGE,
    ]);
    helm.arg(deploy("chart")).args(flags);
    finish(helm.arg("--values").arg(scratch::file("values", values)))
}

pub fn render(values: &str) -> Vec<Value> {
    objects(&template(values, &[]).ok())
}

/// `helm template` of the stand-in for the Consul chart.
pub fn consul_with(mut helm: Command, settings: &str) -> Command {
    helm.args([
        "template",
        "consul",
        "--namespace=discovery",
        "--set",
        settings,
    ]);
    helm.arg(tools::workspace().join("tests/tests/chart/consul"));
    helm
}

pub fn consul(settings: &str) -> String {
    finish(&mut consul_with(tool("helm"), settings)).ok()
}

/// The stand-in's manifests without the lines that it marks to go.
pub fn without_host_ports(manifests: &str) -> String {
    assert!(manifests.contains("# goes"));
    let lines = manifests.split_inclusive('\n');
    lines.filter(|line| !line.contains("# goes")).collect()
}

/// The same, with what those lines say they were as each pod template's first annotation.
pub fn stripped(manifests: &str) -> String {
    const FIRST: &str = "        note: ";
    let newline = if manifests.contains('\r') {
        "\r\n"
    } else {
        "\n"
    };
    let recorded = manifests.split_inclusive("# Source:").map(|document| {
        let marks = document
            .lines()
            .filter_map(|line| line.split_once("# goes: "));
        let mut ports: Vec<_> = marks.map(|(_, port)| port).collect();
        ports.sort_unstable();
        let record = format!("consul-redirect/host-ports: {:?}", ports.join(","));
        document.replace(FIRST, &format!("        {record}{newline}{FIRST}"))
    });
    without_host_ports(&recorded.collect::<String>())
}

pub fn strip(manifests: impl AsRef<[u8]>, flags: &[&str]) -> Finished {
    let input = File::open(scratch::file("manifests", manifests)).unwrap();
    finish(
        tool(tools::product())
            .arg("strip-host-ports")
            .args(flags)
            .stdin(input),
    )
}

/// The objects as Kubernetes reads them, in a fixed order.
pub fn objects(manifests: &str) -> Vec<Value> {
    let mut kubectl = tool("kubectl");
    kubectl.args([
        "patch",
        "--local",
        "--type=merge",
        "--patch={}",
        "--output=json",
        "--filename",
    ]);
    let json = finish(kubectl.arg(scratch::file("manifests", manifests))).ok();
    let objects = serde_json::Deserializer::from_str(&json).into_iter::<Value>();
    let mut objects: Vec<_> = objects.map(Result::unwrap).collect();
    objects.sort_by_key(|object| format!("{} {}", object["kind"], object["metadata"]["name"]));
    objects
}

#[track_caller]
pub fn object<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let mut objects = objects.iter();
    let found = objects.find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
}

pub fn pod_spec<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    &object(objects, kind, name)["spec"]["template"]["spec"]
}

/// The hostPath that a container mounts at `path`, if any. Asserts that it cannot write there.
#[track_caller]
pub fn read_only_host_path<'a>(pod: &'a Value, container: &Value, path: &str) -> Option<&'a Value> {
    let mut mounts = container["volumeMounts"].as_array().unwrap().iter();
    let mount = mounts.find(|mount| mount["mountPath"] == path)?;
    assert_eq!(mount["readOnly"], true);
    let mut volumes = pod["volumes"].as_array().unwrap().iter();
    let volume = volumes.find(|volume| volume["name"] == mount["name"]);
    Some(&volume.unwrap()["hostPath"])
}

pub fn strings(list: &Value) -> Vec<&str> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item.as_str().unwrap())
        .collect()
}

pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}
