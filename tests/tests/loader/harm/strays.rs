//! Programs of an earlier loader whose pins are out of sight.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use lab::bpf::code::{Argument, Code, Helper, Register, Size};
use lab::bpf::{Hook, Kind, Map, Program};
use lab::packet::kernel::programs;
use lab::{Launch, Reached, Refused, assert_says, eventually, finish, scratch, tools};

use super::surroundings::mount_bpffs;
use super::{BOTH_PATHS, CAPABILITIES_ONLY, PORT, Site, assert_all, on_both_shapes};

fn launch_at(site: &Site, pin_dir: &Path) -> Launch {
    site.launch().args(BOTH_PATHS).pin_dir(pin_dir)
}

fn another_pin_dir() -> PathBuf {
    scratch::bpffs().join(scratch::unique("other"))
}

fn uninstall(site: &Site, pin_dir: &Path) -> String {
    let mut command = site.command(tools::product());
    command.args(["uninstall", "--pin-dir"]).arg(pin_dir);
    finish(command.arg("--cgroup").arg(site.root_cgroup().path())).ok()
}

#[track_caller]
fn assert_nothing_is_left(site: &Site, report: &str) {
    assert_says(report, &["nothing of consul-redirect is left"]);
    assert_eq!([site.cgroup_programs(), site.pod_programs()], [[], []]);
    site.assert_calls(Refused);
    assert_eq!(site.pod.dial_udp(site.ip(), PORT), Refused);
    let ifindex = site.ifindex(site.pod.interface());
    assert_eq!(site.tcx_programs(ifindex, Hook::Ingress), [0; 0]);
}

#[test]
fn a_loader_takes_over_from_programs_under_another_pin_dir_or_a_covered_bpffs() {
    for is_covered in [false, true] {
        on_both_shapes(|site| {
            let bpffs = scratch::directory("bpffs");
            mount_bpffs(&bpffs);
            let (old, mut pin_dir) = (site.agent().create(), bpffs.join("pins"));
            launch_at(site, &pin_dir).start().kill();
            let loads = site.load();
            if is_covered {
                mount_bpffs(&bpffs);
            } else {
                pin_dir = another_pin_dir();
            }
            let loader = launch_at(site, &pin_dir).start();
            assert_all(&loads, Reached(old.id()));
            drop(loads);

            // It lives on, so the earlier programs would go on leading to it.
            old.delete_object();
            let new = site.agent().create();
            site.wait_for_calls(Reached(new.id()));
            assert_eq!(site.pod.dial_udp(site.ipv6(), PORT), Reached(new.id()));
            loader.wait_for_log(&["earlier loader"]);
            loader.wait_for_log(&["detached program"]);
            site.assert_hooked_once();

            loader.kill();
            assert_nothing_is_left(site, &uninstall(site, &pin_dir));
        });
    }
}

#[test]
fn a_loader_that_may_not_take_over_is_not_ready_and_says_why() {
    on_both_shapes(|site| {
        let agent = site.agent().create();
        launch_at(site, &site.pin_dir()).start().kill();
        let launch = launch_at(site, &another_pin_dir());
        let loader = launch.clone().under(&CAPABILITIES_ONLY).spawn();

        loader.wait_for_log(&["shadowed"]);
        let answer = loader.get("/readyz").unwrap();
        assert_eq!(answer.status, 503);
        assert_says(
            &answer.body,
            &[&format!("{}:{PORT}", site.ip()), "--pin-dir"],
        );
        assert_says(&launch.doctor().stdout, &["FAIL  shadowed"]);

        assert_says(&site.cli(&["uninstall"]).ok(), &["another installation"]);
        loader.wait_ready();
        site.assert_calls(Reached(agent.id()));
    });
}

#[test]
fn a_second_release_works_on_other_ports_and_is_not_ready_on_the_same() {
    on_both_shapes(|site| {
        let agent = site.agent().create();
        let first = site.launch().args(["--port=8501"]).start();
        let loads = site.load();
        let second = site.launch().pin_dir(another_pin_dir()).listen(9852);

        let clashing = second.clone().args(["--port=8501:8500"]).spawn();
        clashing.wait_for_log(&["shadowed"]);
        assert_eq!(clashing.get("/readyz").unwrap().status, 503);
        clashing.kill();

        // The first release's loader may be down, and its redirects are not the second's to take.
        first.kill();
        second.args(["--port=8502"]).start();
        for &ip in site.ips() {
            assert_eq!(site.pod.dial(ip, 8502), Reached(agent.id()));
        }
        assert_all(&loads, Reached(agent.id()));
    });
}

#[test]
fn uninstall_finds_its_own_programs_under_a_covered_bpffs_and_names_anothers() {
    on_both_shapes(|site| {
        let bpffs = scratch::directory("bpffs");
        mount_bpffs(&bpffs);
        let (agent, pin_dir) = (site.agent().create(), bpffs.join("pins"));
        launch_at(site, &pin_dir).start().kill();
        mount_bpffs(&bpffs);

        let report = uninstall(site, &another_pin_dir());
        assert_says(
            &report,
            &["another installation", &format!("{}:{PORT}", site.ip())],
        );
        assert!(!report.contains("nothing"), "{report}");
        site.assert_calls(Reached(agent.id()));

        let report = uninstall(site, &pin_dir);
        eventually(|| site.pod_programs(), Vec::new());
        assert_nothing_is_left(site, &report);
    });
}

/// Somebody else's program, with the name of one of ours and a map of the same name and shape.
fn namesake(kind: Kind, name: &str, verdict: i32) -> Program {
    let (map, mut code) = (Map::named("frontends", 20, 56, 8192), Code::default());
    code.set(Register::R0, 0);
    for offset in [-24, -16, -8] {
        code.store(Size::Double, Register::Frame, offset, Register::R0);
    }
    let key = Argument::Offset(Register::Frame, -24);
    code.call(Helper::MapLookup, &[Argument::Map(&map), key]);
    code.exit(verdict);
    Program::load(kind, name, &code)
}

#[test]
fn programs_of_others_with_our_names_survive_run_and_uninstall() {
    const PROCEED: i32 = 1;
    const TC_ACT_UNSPEC: i32 = -1;

    on_both_shapes(|site| {
        let (agent, interface) = (site.agent().create(), site.pod.interface());
        let connect = || namesake(Kind::CONNECT4, "connect4", PROCEED);
        let classifier = || namesake(Kind::CLASSIFIER, "redirect_in", TC_ACT_UNSPEC);
        let _links = [
            connect().attach_to(site.pods_cgroup(), Kind::CONNECT4),
            classifier().attach(site, site.ifindex(interface), Hook::Ingress),
        ];
        site.bpftool(&format!(
            "cgroup attach {} connect4 pinned {} multi",
            site.root_cgroup().path().display(),
            connect().pin().display()
        ));
        site.sh(&format!(
            "tc qdisc add dev {interface} clsact
             tc filter add dev {interface} ingress pref 1 bpf direct-action object-pinned {}",
            classifier().pin().display()
        ));
        let attached = || {
            let on_cgroups = [site.cgroup_programs(), site.pod_programs()].concat();
            let on_veth = programs(site, interface, Hook::Ingress).into_iter();
            let ids = on_cgroups.into_iter().map(|program| program.id);
            ids.chain(on_veth.map(|program| program.id.into()))
                .collect::<BTreeSet<_>>()
        };
        let others = attached();
        assert_eq!(others.len(), 4);

        for mechanism in ["--tc-attach=tcx", "--tc-attach=clsact"] {
            let loader = site.launch().args(BOTH_PATHS).args([mechanism]).start();
            site.assert_calls(Reached(agent.id()));
            loader.terminate();
            let all = attached();
            assert!(
                all.is_superset(&others),
                "{others:?} are not all in {all:?}"
            );

            let uninstalled = site.cli(&["uninstall"]);

            assert_eq!(attached(), others);
            for id in all.difference(&others) {
                assert_says(&uninstalled.stderr, &[&format!("detached program {id} ")]);
            }
            assert_says(&uninstalled.ok(), &["nothing of consul-redirect is left"]);
        }
    });
}
