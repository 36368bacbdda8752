//! What a refused command must say, and leave as it was.

use lab::assert_says;
use lab::workstation::Workstation;

use crate::site::{RELEASE, Site};

/// Asserts that a command fails with these words, and changes no pod, DaemonSet, rule or policy.
/// Returns what it said.
#[track_caller]
pub fn assert_refused(site: &Site, desk: &Workstation, command: &str, words: &[&str]) -> String {
    let before = in_force(site);
    let refused = desk.follow(command);
    assert_eq!(refused.code, Some(1), "{refused:#?}");
    assert_says(&refused.stderr, words);
    // Helm 4 quotes a hook's log.
    let hook = refused
        .stderr
        .lines()
        .find(|line| line.contains("is refused") || line.contains("are refused"));
    assert!(!hook.is_some_and(|line| line.contains('\\')), "{hook:?}");
    assert_eq!(in_force(site), before, "{command}");
    site.assert_hooks_left_no_rights();
    refused.stderr
}

/// Like [`assert_refused`], for a rollback or an uninstall of ours. Then runs the command that the
/// refusal gives, which must name `revision` and leave the release deployed.
#[track_caller]
pub fn assert_refused_and_recover(
    site: &Site,
    desk: &Workstation,
    command: &str,
    words: &[&str],
    revision: u64,
) {
    let (before, said) = (in_force(site), assert_refused(site, desk, command, words));
    let recovery = said
        .split('`')
        .find(|part| part.starts_with("helm rollback"));
    let expected = format!("helm rollback {RELEASE} {revision} -n {RELEASE} --no-hooks");
    assert_eq!(recovery, Some(&*expected), "{said}");
    desk.follow(&expected).ok();

    let status = desk.follow(&format!("helm status {RELEASE} -n {RELEASE}"));
    assert_says(&status.ok(), &["STATUS: deployed"]);
    assert_eq!(in_force(site), before);
}

/// All that decides where calls go.
fn in_force(site: &Site) -> String {
    let ours = "-A -l app.kubernetes.io/name=consul-redirect";
    let lists = [
        "daemonsets -A -o jsonpath={.items[*].spec}".to_owned(),
        "pods -n consul -o jsonpath={.items[*].metadata.uid}".to_owned(),
        format!("configmaps {ours} -o jsonpath={{.items[*].data}}"),
        format!("validatingadmissionpolicies {ours} -o jsonpath={{.items[*].spec}}"),
    ];
    lists
        .map(|list| site.kubectl(&format!("get {list}")).ok())
        .join("\n")
}
