//! The pytorch importer.

pub(super) fn parse(_bytes: bytes::Bytes) -> crate::Result<Box<dyn super::Importer>> {
    crate::error::bail!("this format is not read yet")
}
