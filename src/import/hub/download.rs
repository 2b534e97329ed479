//! Fetching a model's config and the headers of its tensors. Its weights stay where they are.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo};
use rayon::prelude::*;

use crate::error::{Error, Located, Result, ensure, error};
use crate::files::{self, FileSet, Sink};
use crate::import::checkpoint::folder::{CONFIG, QUANTIZATION_FILE};
use crate::import::checkpoint::safetensors::{self, HEADER_ENDING, INDEX, SINGLE};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Of a config or an index.
const MOST_FILE_BYTES: u64 = 1 << 28;
const USUAL_ENDPOINT: &str = "https://huggingface.co";

/// Fetches what the cache lacks of a model's config and headers.
pub fn download(id: &str) -> Result<()> {
    let no_cache = || error!("there is no home folder for the cache", help("set HF_HUB_CACHE"));
    let cache = Cache::new(super::cache_folder().ok_or_else(no_cache)?);
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| USUAL_ENDPOINT.to_owned());
    let token = variable("HF_TOKEN").or_else(|| cache.token());
    Hub::new(id, cache, &endpoint, token)?.fetch().at(|| id)
}

/// hf-hub knows the addresses and the cache. Its own transfers take only whole files, never time out, and fail on
/// mirrors that name the revision only in answer to a HEAD request.
struct Hub {
    id: String,
    repo: ApiRepo,
    cache: Cache,
    agent: ureq::Agent,
    token: Option<String>,
}

impl Hub {
    fn new(id: &str, cache: Cache, endpoint: &str, token: Option<String>) -> Result<Self> {
        let api = ApiBuilder::from_cache(cache.clone()).with_endpoint(endpoint.trim_end_matches('/').to_owned());
        let agent = ureq::builder()
            .try_proxy_from_env(true)
            .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
            .timeout(TIMEOUT);
        Ok(Self {
            id: id.to_owned(),
            repo: api.build().map_err(explain)?.model(id.to_owned()),
            cache,
            agent: agent.build(),
            token,
        })
    }

    fn fetch(&self) -> Result<()> {
        let folder = self.snapshot().at(|| CONFIG)?;
        self.file(&folder, QUANTIZATION_FILE).at(|| QUANTIZATION_FILE)?;
        let names = match self.file(&folder, INDEX).at(|| INDEX)? {
            Some(index) => safetensors::indexed_files(&index)?,
            None => BTreeSet::from([SINGLE.to_owned()]),
        };
        let outcomes: Vec<Result<()>> = names
            .par_iter()
            .map(|name| self.header(&folder, name).at(|| name))
            .collect();
        outcomes.into_iter().collect()
    }

    /// The folder of the model's revision in the cache, with its config.
    fn snapshot(&self) -> Result<PathBuf> {
        let cached = self.cache.model(self.id.clone());
        if let Some(folder) = cached.get(CONFIG).as_deref().and_then(Path::parent) {
            return Ok(folder.to_owned());
        }
        let answer = self
            .request("HEAD", CONFIG)
            .call()
            .map_err(|cause| explain(Box::new(cause).into()))?;
        let is_revision = |text: &&str| !text.is_empty() && text.chars().all(|next| next.is_ascii_alphanumeric());
        let revision = answer.header("x-repo-commit").filter(is_revision);
        let revision = revision.ok_or_else(|| error!("the server names no revision", help("check HF_ENDPOINT")))?;
        let repo = Repo::model(self.id.clone()).folder_name();
        let folder = self.cache.path().join(repo).join("snapshots").join(revision);
        self.file(&folder, CONFIG)?;
        cached
            .create_ref(revision)
            .map_err(|cause| files::io_error(&folder, &cause))?;
        Ok(folder)
    }

    /// `None` if the model has no such file.
    fn file(&self, folder: &Path, name: &str) -> Result<Option<PathBuf>> {
        let path = folder.join(name);
        if !path.exists() {
            let Some(bytes) = if_present(read(self.request("GET", name), MOST_FILE_BYTES))? else {
                return Ok(None);
            };
            ensure!(
                (bytes.len() as u64) < MOST_FILE_BYTES,
                "the file is over the limit of {MOST_FILE_BYTES} bytes"
            );
            save(&path, &bytes)?;
        }
        Ok(Some(path))
    }

    /// The header is kept under a name of its own, so that no other tool takes it for the weights.
    fn header(&self, folder: &Path, name: &str) -> Result<()> {
        let path = folder.join(format!("{name}{HEADER_ENDING}"));
        if path.exists() || folder.join(name).exists() {
            return Ok(());
        }
        let first_bytes = |count: u64| {
            read(
                self.request("GET", name)
                    .set("Range", &format!("bytes=0-{}", count - 1)),
                count,
            )
        };
        let Some(start) = if_present(first_bytes(8))? else {
            return Ok(());
        };
        let end = safetensors::header_end(&start)?;
        let header = first_bytes(end).map_err(explain)?;
        ensure!(
            header.len() as u64 == end,
            "the download ended early",
            help("try again")
        );
        save(&path, &header)
    }

    fn request(&self, method: &str, name: &str) -> ureq::Request {
        let request = self.agent.request(method, &self.repo.url(name));
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }
}

fn read(request: ureq::Request, most: u64) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    request
        .call()
        .map_err(Box::new)?
        .into_reader()
        .take(most)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder).map_err(|cause| files::io_error(folder, &cause))?;
    let mut output = FileSet::open(&[]);
    output.write(path, &mut |file| file.write_all(bytes))?;
    output.commit()
}

fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::RequestError(cause) => match **cause {
            ureq::Error::Status(status, _) => Some(status),
            ureq::Error::Transport(_) => None,
        },
        _ => None,
    }
}

fn if_present<T>(outcome: Result<T, ApiError>) -> Result<Option<T>> {
    match outcome {
        Err(error) if status(&error) == Some(404) => Ok(None),
        other => other.map(Some).map_err(explain),
    }
}

fn explain(cause: ApiError) -> Error {
    match status(&cause) {
        Some(status @ (401 | 403)) => error!(
            "the Hub refuses this file ({status})",
            help("check the id; for a gated or private model, accept its terms and set HF_TOKEN")
        ),
        Some(404) => error!(
            "the Hub has no such file",
            help("check the id, or pass a file of the model")
        ),
        _ => error!(
            "the download failed: {cause}",
            help("check the network, and HF_ENDPOINT if it is set")
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::import::Model;
    use crate::import::checkpoint::tests::{tiny_config, tiny_header};

    /// The highest byte that was sent of each file.
    type Sent = Arc<Mutex<Vec<(&'static str, usize)>>>;

    /// Serves `files` on loopback as the Hub does, and returns its address.
    fn mock(files: Vec<(&'static str, Vec<u8>)>) -> (String, Sent) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let sent = Arc::new(Mutex::new(Vec::new()));
        let log = sent.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(std::io::Result::ok);
                let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let is_asked = |name: &str| lines[0].contains(&format!(" /acme/tiny/resolve/main/{name} "));
                let Some((name, bytes)) = files.iter().find(|(name, _)| is_asked(name)) else {
                    let status = if lines[0].contains("/gated/") { 401 } else { 404 };
                    write!(
                        stream,
                        "HTTP/1.1 {status} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                    )
                    .unwrap();
                    continue;
                };
                let last = lines
                    .iter()
                    .find_map(|line| line.split_once("bytes=0-")?.1.parse::<usize>().ok());
                let end = last.map_or(bytes.len(), |last| bytes.len().min(last + 1));
                log.lock().unwrap().push((*name, end));
                let head = format!(
                    "HTTP/1.1 206 Partial\r\nX-Repo-Commit: c0ffee\r\nContent-Range: bytes 0-{}/{}\r\n\
                     Content-Length: {end}\r\nConnection: close\r\n\r\n",
                    end - 1,
                    bytes.len()
                );
                let body = if lines[0].starts_with("HEAD") { 0 } else { end };
                stream.write_all(&[head.as_bytes(), &bytes[..body]].concat()).unwrap();
            }
        });
        (address, sent)
    }

    #[test]
    fn a_config_and_its_headers_are_fetched_and_no_weights() {
        let header = tiny_header("F8_E4M3");
        let (address, sent) = mock(vec![
            (CONFIG, tiny_config().to_string().into()),
            (INDEX, br#"{"weight_map": {"a": "one.safetensors"}}"#.to_vec()),
            ("one.safetensors", [&header[..], &[0; 5000]].concat()),
        ]);
        let cache = tempfile::tempdir().unwrap();
        let fetch = |id| Hub::new(id, Cache::new(cache.path().join("hub")), &address, None)?.fetch();
        fetch("acme/tiny").unwrap();
        let of_weights = |(name, end): &(&str, usize)| (*name == "one.safetensors").then_some(*end);
        assert_eq!(
            sent.lock().unwrap().iter().filter_map(of_weights).max(),
            Some(header.len())
        );

        let config = super::super::cached_in(&cache.path().join("hub"), "acme/tiny").unwrap();
        assert!(!config.with_file_name("one.safetensors").exists());
        let model = Model::open(config.to_str().unwrap()).unwrap();
        let guesses = model.bind(&Default::default()).unwrap().guesses;
        assert!(guesses.warnings()[0].contains("the headers' figure is used"));

        sent.lock().unwrap().clear();
        fetch("acme/tiny").unwrap();
        assert_eq!(*sent.lock().unwrap(), []);
        assert!(fetch("acme/gated").unwrap_err().help().unwrap().contains("HF_TOKEN"));
        assert!(fetch("acme/absent").unwrap_err().cause().contains("no such file"));
    }
}
