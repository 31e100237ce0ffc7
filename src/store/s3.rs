//! A store in an S3 bucket. The SDK retries each request, with backoff and jitter.

use std::time::Duration;

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use secrecy::ExposeSecret;
use tokio::io::AsyncSeekExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::upload::Piece;
use super::{Object, Tagged, Unfinished};
use crate::error::{Error, Result, with_causes};
use crate::job::Bucket;

#[derive(Clone)]
pub struct S3 {
    client: Client,
    pub bucket: String,
    pub endpoint: Option<String>,
    prefix: String,
}

impl S3 {
    pub async fn connect(bucket: &Bucket) -> Self {
        let region = RegionProviderChain::first_try(bucket.region.clone().map(Region::new));
        let region = match bucket.endpoint {
            // The instance's own region says nothing of another store, and asking for it takes seconds off AWS.
            Some(_) => {
                region.or_else(EnvironmentVariableRegionProvider::new()).or_else(ProfileFileRegionProvider::new())
            }
            None => region.or_default_provider(),
        };
        let timeouts =
            TimeoutConfig::builder().connect_timeout(Duration::from_secs(5)).read_timeout(Duration::from_mins(5));
        let mut shared = aws_config::from_env()
            .region(region.or_else("us-east-1"))
            .retry_config(RetryConfig::standard().with_max_attempts(5).with_initial_backoff(Duration::from_millis(400)))
            .timeout_config(timeouts.build());
        if let Some((id, secret)) = &bucket.keys {
            shared =
                shared.credentials_provider(Credentials::new(id, secret.expose_secret(), None, None, "segmill.toml"));
        }
        // The signature covers each body's SHA-256 already, and some stores reject the optional checksum headers.
        let mut config = aws_sdk_s3::config::Builder::from(&shared.load().await)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        if let Some(endpoint) = &bucket.endpoint {
            config = config.endpoint_url(endpoint).force_path_style(true);
        }
        Self {
            client: Client::from_conf(config.build()),
            bucket: bucket.name.clone(),
            endpoint: bucket.endpoint.clone(),
            prefix: bucket.prefix.clone(),
        }
    }

    pub fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Tagged>> {
        match self.client.get_object().bucket(&self.bucket).key(self.full_key(key)).send().await {
            Ok(object) => match object.body.collect().await {
                Ok(body) => Ok(Some(Tagged { bytes: body.into_bytes(), tag: object.e_tag.unwrap_or_default() })),
                Err(error) => Err(Error::unavailable(with_causes(&error)).context(self.doing("read", key))),
            },
            Err(error) if error.code() == Some("NoSuchKey") => Ok(None),
            Err(error) => Err(self.failure("read", key, error)),
        }
    }

    /// Only if the object has this tag, or with none, only if there is no object.
    pub async fn put_if(&self, key: &str, tag: Option<&str>, bytes: Bytes) -> Result<bool> {
        let put = || match tag {
            Some(tag) => self.put(key, bytes.clone()).if_match(tag).send(),
            None => self.put(key, bytes.clone()).if_none_match("*").send(),
        };
        // 409 means that another write was under way, and says nothing of who won. R2 answers 429 to writes in a row.
        let racing =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_jitter().with_max_times(5);
        match put.retry(racing).when(|error| matches!(status(error), Some(409 | 429))).await {
            Ok(_) => Ok(true),
            Err(error) if status(&error) == Some(412) || error.code() == Some("NoSuchKey") => Ok(false),
            Err(error) if status(&error) == Some(501) => {
                Err(Error::usage("the store has no conditional PUT, so two runs could both publish: use another"))
            }
            Err(error) => Err(self.failure("write", key, error)),
        }
    }

    pub async fn list(&self, folder: &str, after: &str, limit: usize) -> Result<Vec<String>> {
        let prefix = self.full_key(&format!("{folder}/"));
        let request =
            self.client.list_objects_v2().bucket(&self.bucket).prefix(&prefix).max_keys(limit.min(1000) as i32);
        let request = request.set_start_after((!after.is_empty()).then(|| format!("{prefix}{after}")));
        let (mut pages, mut names) = (request.into_paginator().send(), Vec::new());
        while names.len() < limit
            && let Some(page) = pages.try_next().await.map_err(|error| self.failure("list", folder, error))?
        {
            let found = page.contents().iter().filter_map(|object| object.key()?.strip_prefix(&prefix));
            names.extend(found.filter(|name| !name.is_empty()).map(str::to_owned));
        }
        names.truncate(limit);
        Ok(names)
    }

    pub async fn objects(&self, prefix: &str) -> Result<Vec<Object>> {
        let request = self.client.list_objects_v2().bucket(&self.bucket).prefix(self.full_key(prefix));
        let pages =
            request.into_paginator().send().try_collect().await.map_err(|error| self.failure("list", prefix, error))?;
        let object = |object: &aws_sdk_s3::types::Object| {
            let key = object.key()?.strip_prefix(&self.prefix).filter(|key| !key.ends_with('/'))?.to_owned();
            Some(Object {
                key,
                bytes: object.size().unwrap_or_default() as u64,
                stamp: format!("{} {}", object.size().unwrap_or_default(), object.e_tag().unwrap_or_default()),
            })
        };
        Ok(pages.iter().flat_map(|page| page.contents()).filter_map(object).collect())
    }

    pub async fn download(&self, key: &str) -> Result<std::fs::File> {
        let request = self.client.get_object().bucket(&self.bucket).key(self.full_key(key));
        let object = request.send().await.map_err(|error| self.failure("read", key, error))?;
        let copy = async {
            let mut file = tokio::fs::File::from_std(tempfile::tempfile()?);
            tokio::io::copy_buf(&mut object.body.into_async_read(), &mut file).await?;
            file.rewind().await?;
            Ok::<_, std::io::Error>(file.into_std().await)
        };
        copy.await.map_err(|error| Error::unavailable(with_causes(&error)).context(self.doing("download", key)))
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        let request = self.client.delete_object().bucket(&self.bucket).key(self.full_key(key));
        request.send().await.map(drop).map_err(|error| self.failure("delete", key, error))
    }

    /// One piece goes in one request, and more as a multipart upload, which is aborted unless it completes.
    pub async fn upload(&self, key: &str, mut pieces: mpsc::UnboundedReceiver<Piece>) -> Result<()> {
        let Some(first) = pieces.recv().await else { return Ok(()) };
        if first.is_last {
            let sent = self.put(key, first.bytes.clone()).send().await;
            return sent.map(drop).map_err(|error| self.failure("write", key, error));
        }
        let begun = self.client.create_multipart_upload().bucket(&self.bucket).key(self.full_key(key)).send().await;
        let id = begun.map_err(|error| self.failure("write", key, error))?.upload_id.unwrap_or_default();
        let completed = self.upload_parts(key, &id, first, pieces).await;
        if completed != Ok(true) {
            // The first failure is the one to report.
            self.abort(&Unfinished { key: key.to_owned(), id }).await.ok();
        }
        completed.map(drop)
    }

    pub async fn abort(&self, Unfinished { key, id }: &Unfinished) -> Result<()> {
        match self
            .client
            .abort_multipart_upload()
            .bucket(&self.bucket)
            .key(self.full_key(key))
            .upload_id(id)
            .send()
            .await
        {
            Err(error) if error.code() != Some("NoSuchUpload") => Err(self.failure("abort the upload of", key, error)),
            _ => Ok(()),
        }
    }

    /// The first thousand. Once those are aborted, the next call gives more.
    pub async fn unfinished(&self, prefix: &str) -> Result<Vec<Unfinished>> {
        let request = self.client.list_multipart_uploads().bucket(&self.bucket).prefix(self.full_key(prefix));
        let page = request.send().await.map_err(|error| self.failure("list the uploads to", prefix, error))?;
        let upload = |upload: &aws_sdk_s3::types::MultipartUpload| {
            Some(Unfinished {
                key: upload.key()?.strip_prefix(&self.prefix)?.to_owned(),
                id: upload.upload_id()?.to_owned(),
            })
        };
        Ok(page.uploads().iter().filter_map(upload).collect())
    }

    /// False if the writer gave up.
    async fn upload_parts(
        &self,
        key: &str,
        id: &str,
        first: Piece,
        mut rest: mpsc::UnboundedReceiver<Piece>,
    ) -> Result<bool> {
        let (mut sending, mut sent) = (JoinSet::new(), Vec::new());
        let mut piece = first;
        for number in 1.. {
            let is_last = piece.is_last;
            sending.spawn(self.clone().upload_part(key.to_owned(), id.to_owned(), number, piece));
            while let Some(part) = if is_last { sending.join_next().await } else { sending.try_join_next() } {
                sent.push(part??);
            }
            if is_last {
                break;
            }
            let Some(next) = rest.recv().await else { return Ok(false) };
            piece = next;
        }
        sent.sort_by_key(CompletedPart::part_number);
        let parts = CompletedMultipartUpload::builder().set_parts(Some(sent)).build();
        let request = self.client.complete_multipart_upload().bucket(&self.bucket).key(self.full_key(key));
        match request.upload_id(id).multipart_upload(parts).send().await {
            Ok(_) => Ok(true),
            // A retry after a lost reply finds the upload gone, and the object there.
            Err(error) if error.code() == Some("NoSuchUpload") && self.exists(key).await => Ok(true),
            Err(error) => Err(self.failure("write", key, error)),
        }
    }

    async fn upload_part(self, key: String, id: String, number: i32, piece: Piece) -> Result<CompletedPart> {
        let request = self.client.upload_part().bucket(&self.bucket).key(self.full_key(&key)).upload_id(id);
        let request = request.part_number(number).body(piece.bytes.clone().into()).customize();
        let part = if piece.checks_itself { request.disable_payload_signing() } else { request }.send().await;
        let tag = part.map_err(|error| self.failure("write", &key, error))?.e_tag;
        Ok(CompletedPart::builder().part_number(number).set_e_tag(tag).build())
    }

    async fn exists(&self, key: &str) -> bool {
        self.client.head_object().bucket(&self.bucket).key(self.full_key(key)).send().await.is_ok()
    }

    fn put(&self, key: &str, bytes: Bytes) -> aws_sdk_s3::operation::put_object::builders::PutObjectFluentBuilder {
        self.client.put_object().bucket(&self.bucket).key(self.full_key(key)).body(bytes.into())
    }

    fn doing(&self, verb: &str, key: &str) -> String {
        format!("cannot {verb} s3://{}/{}", self.bucket, self.full_key(key))
    }

    fn failure<E: ProvideErrorMetadata + std::error::Error + 'static>(
        &self,
        verb: &str,
        key: &str,
        error: SdkError<E>,
    ) -> Error {
        let reply =
            |status| format!("{status} {} {}", error.code().unwrap_or_default(), error.message().unwrap_or_default());
        let failure = match (status(&error), with_causes(&error)) {
            (Some(status @ (301 | 401 | 403 | 404)), _) => {
                Error::usage(reply(status)).note("Check the bucket, region, endpoint and credentials in segmill.toml.")
            }
            (Some(status), _) => Error::unavailable(reply(status)),
            (None, causes) if causes.contains("credential") => Error::usage("found no AWS credentials").note(
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, an AWS profile or role, or keys in segmill.toml.",
            ),
            (None, causes) => Error::unavailable(causes),
        };
        failure.context(self.doing(verb, key))
    }
}

fn status<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}
