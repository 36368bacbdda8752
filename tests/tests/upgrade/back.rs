//! From the binary under test back to a release.

use std::thread::sleep;
use std::time::Duration;

use lab::{docs, eventually};

use crate::callers::{Callers, assert_counted, call_round, wait_for_agent, wait_for_no_redirect};
use crate::installation::from_every_release;

/// For how long the programs serve the entries of an earlier release. Nothing shows when it ends.
const HANDOVER: Duration = Duration::from_secs(10);

#[test]
fn going_back_and_upgrading_again_fails_no_call() {
    from_every_release(|installation| {
        let (site, agent) = (installation.site, installation.agent());
        let current = installation.current().start();
        let mut callers = Callers::start(site, &agent);
        call_round(site, &agent);

        current.terminate();
        let released = installation.released().start();
        callers.assert_undisturbed();
        call_round(site, &agent);
        assert_counted(site, &installation.released_status(), 2);

        released.terminate();
        let current = installation.current().start();
        callers.assert_undisturbed();
        call_round(site, &agent);
        assert_counted(site, &site.node.status(), 3);
        eventually(|| installation.root_links(), 0);

        drop(callers);
        current.terminate();
        installation.remove_with("consul-redirect uninstall");
        installation.assert_nothing_is_left();
    });
}

#[test]
fn after_going_back_the_release_follows_the_agent_and_can_be_removed() {
    from_every_release(|installation| {
        let (site, old) = (installation.site, installation.agent());
        installation.current().start().terminate();
        let released = installation.released().start();
        call_round(site, &old);

        old.delete();
        let new = installation.agent();
        wait_for_agent(site, &new);
        call_round(site, &new);

        released.terminate();
        installation.released_cli(&["uninstall"]);
        wait_for_no_redirect(site);

        let [_, clean_up] = docs::commands("install.md", "Go back");
        installation.remove_with(&clean_up);
        installation.assert_nothing_is_left();
    });
}

/// The later programs stay in front of the release's, and stop serving some time after it starts.
#[test]
fn no_call_fails_while_the_later_programs_give_way() {
    from_every_release(|installation| {
        let (site, agent) = (installation.site, installation.agent());
        installation.current().start().terminate();
        installation.released().start();
        let mut callers = Callers::start(site, &agent);

        sleep(HANDOVER + Duration::from_secs(1));

        callers.assert_undisturbed();
        call_round(site, &agent);
        assert_counted(site, &installation.released_status(), 1);
    });
}
