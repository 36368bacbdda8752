//! The flags that give the rules.

use std::path::PathBuf;

use anyhow::Result;

use super::{Datapath, Fields, Namespace, PortSpec, Range, Rule, Selector, ServiceName, file};

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Rules")]
pub struct RuleFlags {
    /// The agents' namespace [default: consul]
    #[arg(long)]
    namespace: Option<Namespace>,

    /// The agents' labels [default: app=consul,component=client]
    #[arg(long)]
    selector: Option<Selector>,

    /// A Service that gives the selector and the target ports
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with_all = ["namespace", "selector"])]
    service: Option<ServiceName>,

    /// A port at the node's addresses; TARGET is a number or a container port's name. Repeatable
    /// [default: 8500, 8501 and 8502 over TCP]
    #[arg(
        long = "port",
        value_name = "PORT[:TARGET][/tcp|/udp]",
        value_delimiter = ','
    )]
    ports: Vec<PortSpec>,

    /// Let in callers from this range outside the node. Repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow_from: Vec<Range>,

    /// How local pods' TCP is translated [default: socket]
    #[arg(long, ignore_case = true)]
    datapath: Option<Datapath>,

    /// Plan and count, but translate and refuse nothing
    #[arg(long)]
    observe: bool,

    /// A YAML file of named rules, in place of the flags above. It is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["namespace", "selector", "service", "ports", "allow_from", "datapath"])]
    pub config: Option<PathBuf>,
}

impl RuleFlags {
    /// The rules, sorted by name.
    pub fn rules(&self) -> Result<Vec<Rule>> {
        if let Some(path) = &self.config {
            return self.rules_in(&file::read(path)?);
        }
        Ok(vec![Rule::try_from(Fields {
            name: "default".parse()?,
            service: self.service.clone(),
            namespace: self.namespace.clone(),
            selector: self.selector.clone(),
            ports: (!self.ports.is_empty()).then(|| self.ports.clone()),
            allow_from: Some(self.allow_from.clone()),
            datapath: self.datapath.unwrap_or_default(),
            observe: self.observe,
        })?])
    }

    /// The rules in `text`, which was read from `--config`.
    pub fn rules_in(&self, text: &str) -> Result<Vec<Rule>> {
        let path = self.config.clone().unwrap_or_default();
        let mut rules =
            file::parse(text).map_err(|error| error.context(path.display().to_string()))?;
        for rule in &mut rules {
            rule.observe |= self.observe;
        }
        Ok(rules)
    }

    /// Whether no flag says which pods and ports are meant.
    pub fn are_defaults(&self) -> bool {
        self.config.is_none()
            && self.service.is_none()
            && self.namespace.is_none()
            && self.selector.is_none()
            && self.ports.is_empty()
    }
}
