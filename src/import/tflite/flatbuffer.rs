//! A FlatBuffer reader. A field that is absent has its default; one that points outside the file is an error.

use std::cell::Cell;

use crate::error::{Error, Result, ensure, error};

/// About what the decoded form of one table takes.
const TABLE_COST: usize = 128;
const MOST_DECODED_BYTES: usize = 1 << 30;

/// A little-endian number.
pub trait Scalar: Copy {
    const WIDTH: usize = size_of::<Self>();
    fn read(bytes: &[u8]) -> Option<Self>;
}

macro_rules! scalars {
    ($($type:ty),+) => {
        $(impl Scalar for $type {
            fn read(bytes: &[u8]) -> Option<Self> {
                bytes.first_chunk().map(|&chunk| Self::from_le_bytes(chunk))
            }
        })+
    };
}
scalars!(i8, u8, u16, i32, u32, u64);

fn outside(what: &str, at: usize) -> Error {
    error!(
        "{what} at byte {at} reaches outside the file, which is damaged or cut short",
        help("copy or convert the model again")
    )
}

pub struct FlatBuffer<'a> {
    bytes: &'a [u8],
    /// Many offsets may point at one table, so a small file could otherwise decode into any amount.
    budget: Cell<usize>,
}

impl<'a> FlatBuffer<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            budget: Cell::new(MOST_DECODED_BYTES.min(bytes.len().saturating_mul(64))),
        }
    }

    pub fn root(&'a self) -> Result<Table<'a>> {
        self.table_at(self.follow(0)?)
    }

    pub fn table_at(&'a self, at: usize) -> Result<Table<'a>> {
        let vtable = at
            .checked_add_signed(-(self.scalar::<i32>(at)? as isize))
            .ok_or_else(|| outside("a table", at))?;
        let length = usize::from(self.scalar::<u16>(vtable)?);
        let slots = self
            .bytes
            .get(vtable + 4..vtable + length)
            .ok_or_else(|| outside("a table", at))?;
        Ok(Table { file: self, at, slots })
    }

    fn scalar<T: Scalar>(&self, at: usize) -> Result<T> {
        self.bytes
            .get(at..)
            .and_then(T::read)
            .ok_or_else(|| outside("a field", at))
    }

    fn follow(&self, at: usize) -> Result<usize> {
        Ok(at.saturating_add(self.scalar::<u32>(at)? as usize))
    }

    fn spend(&self, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= self.budget.get(),
            "the file's tables refer to far more than it holds",
            help("convert the model again")
        );
        self.budget.set(self.budget.get() - bytes);
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct Table<'a> {
    file: &'a FlatBuffer<'a>,
    pub at: usize,
    slots: &'a [u8],
}

impl<'a> Table<'a> {
    /// Where a field lies in the file, unless it is absent.
    pub fn field(&self, slot: usize) -> Option<usize> {
        let distance = u16::read(self.slots.get(2 * slot..)?)?;
        (distance != 0).then(|| self.at + usize::from(distance))
    }

    pub fn number<T: Scalar>(&self, slot: usize, default: T) -> Result<T> {
        self.field(slot).map_or(Ok(default), |at| self.file.scalar(at))
    }

    pub fn table(&self, slot: usize) -> Result<Option<Self>> {
        self.field(slot)
            .map(|at| self.file.table_at(self.file.follow(at)?))
            .transpose()
    }

    /// Where the elements of a vector lie in the file. They are not read.
    pub fn span(&self, slot: usize, width: usize) -> Result<std::ops::Range<usize>> {
        let Some(field) = self.field(slot) else { return Ok(0..0) };
        let at = self.file.follow(field)?;
        let length = (self.file.scalar::<u32>(at)? as usize).saturating_mul(width);
        let span = at + 4..(at + 4).saturating_add(length);
        if span.end <= self.file.bytes.len() {
            Ok(span)
        } else {
            Err(outside("a list", at))
        }
    }

    fn elements(&self, slot: usize, width: usize) -> Result<&'a [u8]> {
        let span = self.span(slot, width)?;
        self.file.spend(span.len())?;
        Ok(&self.file.bytes[span])
    }

    pub fn numbers<T: Scalar>(&self, slot: usize) -> Result<Vec<T>> {
        Ok(self
            .elements(slot, T::WIDTH)?
            .chunks(T::WIDTH)
            .filter_map(T::read)
            .collect())
    }

    pub fn text(&self, slot: usize) -> Result<String> {
        Ok(String::from_utf8_lossy(self.elements(slot, 1)?).into_owned())
    }

    /// Decodes each table of a vector. A failure is placed as `what` and its index.
    pub fn tables<T>(&self, slot: usize, what: &str, mut decode: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let span = self.span(slot, 4)?;
        self.file.spend((span.len() / 4).saturating_mul(TABLE_COST))?;
        let mut each = |at| decode(self.file.table_at(self.file.follow(at)?)?);
        span.step_by(4)
            .enumerate()
            .map(|(index, at)| each(at).map_err(|error| error.at(format!("{what} {index}"))))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A root table whose slot 0 is 7, slot 1 is absent and slot 2 is the vector [5, 6].
    fn sample() -> Vec<u8> {
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let vtable = [10u16, 12, 4, 0, 8, 0].map(u16::to_le_bytes).concat();
        [words(&[16]), vtable, words(&[12, 7, 4, 2, 5, 6])].concat()
    }

    #[test]
    fn an_absent_field_has_its_default() {
        let bytes = sample();
        let file = FlatBuffer::new(&bytes);
        let root = file.root().unwrap();
        assert_eq!([0, 1, 9].map(|slot| root.number(slot, 1i32).unwrap()), [7, 1, 1]);
        assert_eq!(
            (root.numbers::<i32>(2).unwrap(), root.numbers::<i32>(1).unwrap()),
            (vec![5, 6], vec![])
        );
    }

    #[test]
    fn a_field_that_is_cut_off_is_not_taken_as_absent() {
        let bytes = sample();
        for length in 0..bytes.len() {
            let file = FlatBuffer::new(&bytes[..length]);
            assert!(file.root().and_then(|root| root.numbers::<i32>(2)).is_err(), "{length}");
        }
    }

    #[test]
    fn reading_one_vector_over_and_over_ends() {
        let bytes = sample();
        let file = FlatBuffer::new(&bytes);
        assert!((0..1000).any(|_| file.root().unwrap().numbers::<i32>(2).is_err()));
    }
}
