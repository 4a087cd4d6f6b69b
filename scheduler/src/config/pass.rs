//! How settings pass from one process to the next: to a program that a command runs, from a driver
//! to the nodes that run its workers, and from a node to a worker.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::file;
use super::load::Config;
use super::table::{CONFIG, Reach, SETTINGS, Setting};
use crate::ConfigError;

type Variables = Vec<(String, String)>;

impl Config {
    /// The settings of a process that were given, or changed since, as variables for a program.
    pub fn to_variables(&self) -> Variables {
        self.variables(|_| true)
    }

    /// Those of them that a driver's workers get on the nodes of a cluster.
    pub fn job_variables(&self) -> Variables {
        self.variables(|setting| setting.reach != Reach::Machine)
    }

    /// The settings of a worker of this node, which runs in `folder`. `job` is its driver's
    /// [variables](Self::job_variables), and `own` those of its spawn, which come out on top.
    pub fn for_worker(
        &self,
        job: &[(String, String)],
        own: &[(String, String)],
        folder: &Path,
    ) -> Result<Self, ConfigError> {
        let node = self.to_variables();
        let holds_here = |(name, value): &&(String, String)| {
            let is_path = |it: &Setting| it.reach == Reach::JobPath && it.variable() == *name;
            !SETTINGS.iter().any(is_path)
                || node.iter().all(|(given, _)| given != name) && Path::new(value).exists()
        };
        let given = node.iter().chain(job.iter().filter(holds_here)).chain(own);
        let variables = given.map(|(name, value)| (name.into(), value.into()));
        let home = env::home_dir().map(|home| ("HOME".into(), home.into()));

        // `node` stands for the node's file too, so a file is read only if the spawn names one.
        let names_file = |(name, value): &(String, String)| {
            *name == Setting::variable_of(CONFIG) && !value.trim().is_empty()
        };
        Self::from_sources(&[], home.into_iter().chain(variables), |path| {
            let path = folder.join(path);
            // A pipe would block the agent.
            let is_read = own.iter().any(names_file) && {
                let found = fs::metadata(&path)?;
                found.is_file() || found.is_dir()
            };
            if is_read { file::read(&path) } else { Ok(Vec::new()) }
        })
    }

    fn variables(&self, is_wanted: impl Fn(&Setting) -> bool) -> Variables {
        let defaults = Self::with_defaults(PathBuf::new(), PathBuf::new());
        let variable = |setting: &Setting| {
            let show = setting.show.filter(|_| is_wanted(setting))?;
            let is_set = self.is_given(setting.key) || show(self) != show(&defaults);
            Some((setting.variable(), show(self).filter(|_| is_set)?))
        };
        SETTINGS.iter().filter_map(variable).collect()
    }
}
