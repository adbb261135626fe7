//! Files that can be taken back. Each is listed before it is created, and no other is ever touched.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::report::Report;

const FORMAT: u32 = 1;

/// A file as it should be.
pub(super) struct Wanted {
    pub path: PathBuf,
    pub content: Vec<u8>,
    pub mode: u32,
    pub group: Option<u32>,
    pub purpose: String,
}

/// The files and folders that setting up has created.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u32,
    #[serde(default)]
    created: BTreeSet<PathBuf>,
    #[serde(skip)]
    path: PathBuf,
}

impl Wanted {
    pub(super) fn new(path: String, content: impl Into<Vec<u8>>, mode: u32, purpose: &str) -> Self {
        Self {
            path: path.into(),
            content: content.into(),
            mode,
            group: None,
            purpose: purpose.into(),
        }
    }

    fn is_in_place(&self) -> bool {
        let has_rights = |file: fs::Metadata| {
            file.mode() & 0o7777 == self.mode && self.group.is_none_or(|group| group == file.gid())
        };
        self.path.metadata().is_ok_and(has_rights)
            && fs::read(&self.path).is_ok_and(|content| content == self.content)
    }

    /// All at once, as a guest may be starting.
    fn write(&self) -> anyhow::Result<()> {
        let mut file =
            tempfile::NamedTempFile::new_in(self.path.parent().context("it has no folder")?)?;
        file.write_all(&self.content)?;
        fchown(&file, None, self.group)?;
        file.as_file().set_permissions(Permissions::from_mode(self.mode))?;
        file.as_file().sync_all()?;
        file.persist(&self.path)?;
        Ok(())
    }
}

/// The text of a file; `None` if there is none.
pub(super) fn read(path: impl AsRef<Path>) -> anyhow::Result<Option<String>> {
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => text.map(Some).with_context(|| format!("cannot read {}", path.as_ref().display())),
    }
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

impl Manifest {
    pub(super) fn load(layout: &Layout) -> anyhow::Result<Self> {
        let path = layout.system("/var/lib/pageferry-setup.json");
        let Some(text) = read(&path)? else {
            return Ok(Self { format: FORMAT, created: BTreeSet::new(), path: path.into() });
        };
        let manifest: Self = serde_json::from_str(&text)
            .with_context(|| format!("cannot read {path}, the list of installed files"))?;
        ensure!(manifest.format == FORMAT, "{path} is from a newer pageferry: use that one");
        Ok(Self { path: path.into(), ..manifest })
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.created.iter().map(PathBuf::as_path)
    }

    /// Puts `files` in place, or if one would replace somebody else's, none.
    pub(super) fn install<'a>(
        &mut self,
        files: impl IntoIterator<Item = &'a Wanted>,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let files = Vec::from_iter(files);
        let is_foreign = |path: &Path| exists(path) && !self.created.contains(path);
        if let Some(file) = files.iter().find(|file| is_foreign(&file.path)) {
            bail!(
                "{} is in the way, and pageferry did not install it: move it elsewhere",
                file.path.display()
            );
        }
        let ancestors = files.iter().flat_map(|file| file.path.ancestors().skip(1));
        let folders: BTreeSet<_> = ancestors.filter(|folder| !exists(folder)).collect();
        let known = self.created.len();
        self.created.extend(folders.iter().map(PathBuf::from));
        self.created.extend(files.iter().map(|file| file.path.clone()));
        if self.created.len() > known {
            self.save(report)?;
        }
        // Whatever the umask, QEMU's user must get through. Parents sort before their children.
        for folder in folders.into_iter().filter(|_| !report.dry_run) {
            fs::create_dir(folder)
                .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))
                .with_context(|| format!("cannot create {}", folder.display()))?;
        }
        files.iter().filter(|file| !file.is_in_place()).try_for_each(|file| put(file, report))
    }

    /// Removes what was created and is `unwanted`, and this list once it is empty.
    pub(super) fn remove(
        &mut self,
        unwanted: impl Fn(&Path) -> bool,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let paths: Vec<_> =
            self.created.iter().rev().filter(|path| unwanted(path)).cloned().collect();
        self.created.retain(|path| !unwanted(path));
        let mut kept: Vec<&Path> = Vec::new();
        for path in paths.iter().filter(|path| exists(path)) {
            let Ok(entries) = fs::read_dir(path) else {
                report.change("remove", path.display(), "", || Ok(fs::remove_file(path)?))?;
                continue;
            };
            let stays = |entry: PathBuf| !paths.contains(&entry) || kept.contains(&&*entry);
            if entries.flatten().any(|entry| stays(entry.path())) {
                kept.push(path);
            } else if !report.dry_run {
                fs::remove_dir(path)
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        let notes = kept
            .iter()
            .map(|folder| format!("{} stays, as it holds other files.", folder.display()));
        report.left_to_do.extend(notes);
        match (paths.is_empty(), self.created.is_empty()) {
            (true, _) => Ok(()),
            (false, false) => self.save(report),
            (false, true) => report
                .change("remove", self.path.display(), "", || Ok(fs::remove_file(&self.path)?)),
        }
    }

    fn save(&self, report: &mut Report) -> anyhow::Result<()> {
        let (path, content) = (self.path.clone(), serde_json::to_vec_pretty(self)?);
        let purpose = "the list for --undo".into();
        put(&Wanted { path, content, mode: 0o644, group: None, purpose }, report)
    }
}

fn put(file: &Wanted, report: &mut Report) -> anyhow::Result<()> {
    let action = if exists(&file.path) { "update" } else { "create" };
    report.change(action, file.path.display(), &file.purpose, || file.write())
}
